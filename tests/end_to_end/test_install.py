"""A wheel and a git URL each install into an empty environment, and work from there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import records, run
from tests.support.slurm import TOOLS

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet", "--native-tls"]


def interpreter(version):
    """Where the machine has no such version, the test's own."""
    found = [
        *Path.home().glob(f".pyenv/versions/{version}.*/bin/python"),
        *Path("/usr/bin").glob(f"python{version}"),
    ]
    return found[0] if found else sys.executable


def as_wheel(folder):
    subprocess.run([*UV, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def as_git_url(folder):
    """Of the working tree, so that what is not yet committed is tested too."""
    shutil.copytree(
        ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "hpctune-[0-9d]*", "tests")
    )
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in "init -q", "add .", "commit -qm copy":
        subprocess.run([*git, *step.split()], check=True)
    return f"git+file://{folder}"


@pytest.mark.needs(*TOOLS, "git")
@pytest.mark.parametrize(
    ("source", "version"), [(as_wheel, "3.13"), pytest.param(as_git_url, "3.11", marks=pytest.mark.long)]
)
def test_a_clean_install_runs_the_demo_and_a_slurm_job(slurm, tmp_path, source, version):
    home, python = tmp_path / "a folder", interpreter(version)
    subprocess.run([*UV, "venv", "--python", python, home], check=True)
    pinned = "--constraint", ROOT / "requirements.lock"
    subprocess.run(
        [*UV, "pip", "install", "--python", home, *pinned, source(tmp_path / "source")], check=True
    )
    hpctune = tmp_path / "hpctune"
    hpctune.symlink_to(home / "bin/hpctune")  # as pipx leaves it
    plain = {"PATH": os.defpath}

    demo = run(hpctune, "demo", "--seconds", 3, cwd=tmp_path, env=os.environ | plain)
    assert demo.returncode == 0, demo.stderr
    assert "compute_bound" in demo.stdout

    flags = "--virtual-node", "--out", "r"
    job = slurm.run(hpctune, "run", *flags, "--", "srun", "-N2", "sleep", 1, cwd=tmp_path, env=plain)
    assert job.returncode == 0, job.stderr
    assert [(record.node, record.energy_j > 0) for record in records(tmp_path / "r")] == [
        ("n1", True),
        ("n2", True),
    ]

    assert os.access(home / "share/hpctune/slurm/prolog.sh", os.X_OK)
    assert "--max-slowdown" in (home / "share/man/man1/hpctune-run.1").read_text().replace("\\-", "-")
    assert list(home.glob("lib/*/site-packages/hpctune/include/*.h"))
