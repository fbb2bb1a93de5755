"""Writes what a release stores and prints, for the tests beside this file.

Run it as root in a checkout of that release, with the release installed and on PATH:
python PATH/TO/write_files.py FOLDER
It follows the latest release; the history has the script that wrote each earlier folder.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

sys.path.insert(0, os.getcwd())

from tests.support import fake_node, traces
from tests.support.hooked import hooked_cluster
from tests.support.jobs import EXAMPLES, compile_c
from tests.support.mixed_jobs import keep_ledger, read_when_complete, run_jobs
from tests.support.slurm import cluster

RUNS = {
    "guarded": "--virtual-node -- ./two_regions 130 0.8",
    "paper": "--virtual-node --policy paper -- ./two_regions 25 0.8",
    "static": "--virtual-node --policy static --core-mhz 2000 --uncore-mhz 2400 -- ./two_regions 15 0.8",
    "monitor": "--virtual-node --policy monitor -- ./two_regions 15 0.8",
}
TWO_NODES = "--virtual-node --restart discard -- ./two_regions 130 0.8"
PRINTED = [
    *(f"report runs/{name}" for name in [*RUNS, "two-nodes"]),
    "report runs",
    "compare runs/monitor runs/static",
    "compare evidence/tuned-1 evidence/tuned-2 --against evidence/bare-1 evidence/bare-2",
    "usage ledger",
    "usage runs",
    "learned",
    "phases runs/monitor",
    "phases power.csv --model default.npz",
    "phases power.csv --model paper.npz",
    "evaluate kernels.csv --method paper --trials 2 --folds 2",
    "simulate --workload=rugged_1 --surfaces rugged --windows 30",
    "doctor",
    "restore",
]


def hpctune(line, prefix=(), **options):
    words = [word.replace("rugged_1", "rugged 1") for word in line.split()]
    return subprocess.run([*prefix, "hpctune", *words], check=True, stdout=subprocess.PIPE, **options).stdout


def write_runs():
    program = compile_c(EXAMPLES / "c/two_regions.c", ".")
    with cluster() as slurm:
        hpctune(f"run --out runs/two-nodes {TWO_NODES}", ["srun", "-N2"], env=slurm.environment)
    for name, line in RUNS.items():
        hpctune(f"run --restart discard --out runs/{name} {line}")
    program.unlink()
    hpctune("learned export two_regions tuning-model.json")


def write_site_files(scratch):
    """A ledger, the steps of a case and a trial's evidence, from jobs on a cluster with the hooks."""
    program = compile_c(EXAMPLES / "c/two_regions.c", scratch)
    with hooked_cluster() as site:
        ledger = keep_ledger(site)
        read_when_complete(ledger, run_jobs(site, ["wrapped", "bare", "array", "shared"])[1])
        shutil.copytree(ledger, "ledger")
        shutil.copy(program, site.work)
        for _ in range(3):
            step = "--policy per-step --case small -- srun --exclusive -N1 -n1 ./two_regions 25 0.5"
            site.start("hpctune", "run", *step.split()).communicate()
        shutil.copytree(site.work / ".local/state/hpctune/learned/steps", "state/hpctune/learned/steps")
        script = site.work.parent / "prefix/share/hpctune/slurm/evidence.sbatch"
        submit = "sbatch", "--wait", "--export=ALL,EVIDENCE_PAIRS=2,EVIDENCE_REST=0", script
        site.start(*submit, "srun", "./two_regions", "10", "0.8").communicate()
        evidence = next(path for path in site.work.glob("evidence-*") if path.is_dir())
        shutil.copytree(evidence, "evidence", ignore=shutil.ignore_patterns(".*", "output", "meters.log"))
        for record in Path("evidence").rglob("*.json"):
            record.write_text(record.read_text().replace(str(site.work.parent), "/scratch"))


def write_phase_models():
    traces.write_labelled(Path("kernels.csv"), traces.example_set(repeats=4))
    traces.write_log(Path("power.csv"), traces.joined(list(traces.SHAPES) * 2)[0])
    for method in ("default", "paper"):
        hpctune(f"train kernels.csv --method {method} --out {method}.npz")


def write_node_state(scratch):
    """A loan, and the journal of a run that was killed. @NODE@ stands for the folder of the node's files."""
    node = fake_node.small(scratch / "node", cpus=2)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": "65534", "SLURM_JOB_EXCLUSIVE": "NODE"}
    with fake_node.tuning_process(node):
        pass
    (journal,) = node.roots.run_dir.glob("*/journal*.json")
    texts = {"journal.json": journal.read_text()}
    hpctune("restore", env=os.environ | node.environ)
    hpctune("prolog", env=os.environ | node.environ | job)
    texts["loan.json"] = (node.roots.run_dir / "slurm/loan.json").read_text()
    for name, text in texts.items():
        Path(name).write_text(text.replace(str(scratch / "node"), "@NODE@") + "\n")


def main(folder):
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(folder):
        os.environ |= {"XDG_STATE_HOME": str(folder / "state"), "SLURMD_NODENAME": "n1"}
        write_runs()
        write_site_files(Path(scratch))
        write_phase_models()
        write_node_state(Path(scratch).resolve())
        printed = {line: json.loads(hpctune(f"{line} --json")) for line in PRINTED}
        Path("printed.json").write_text(json.dumps(printed, separators=(",", ":")) + "\n")
        surface = subprocess.check_output([sys.executable, Path(__file__).with_name("surface.py")])
        Path("surface.json").write_bytes(surface)
        for leftover in Path("runs").glob("*/.*"):
            shutil.rmtree(leftover)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
