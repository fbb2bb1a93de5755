"""Runs `hpctune` as a user would, and reads what it left."""

import json
import subprocess
from pathlib import Path

from hpctune.store.run_folder.reader import open_run

EXAMPLES = Path(__file__).parents[2] / "examples"
INCLUDE = EXAMPLES.parent / "hpctune/include"
MELT = EXAMPLES / "lammps/in.melt"


def wrap(folder, *flags):
    return ["hpctune", "run", "--out", str(folder), *map(str, flags), "--"]


def run(*command, **options):
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)


def as_json(command, *arguments):
    result = run("hpctune", command, *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def records(folder):
    return sorted(open_run(folder).records(), key=lambda record: record.node)


def shares(folder):
    return {function["name"]: function["self_share"] for function in as_json("report", folder)["functions"]}


def compile_c(source, folder, *flags, compiler="gcc"):
    program = Path(folder, Path(source).stem)
    subprocess.run([compiler, "-O2", "-fomit-frame-pointer", source, "-o", program, *flags], check=True)
    return program


def descendants(pid):
    """Process ids by name."""
    found = {}
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, task.read_text().split()):
            try:
                found |= {Path(f"/proc/{child}/comm").read_text().strip(): child} | descendants(child)
            except OSError:
                continue
    return found
