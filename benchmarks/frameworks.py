"""How much of a PyTorch run, after its imports, lies in tuned regions. The runs are on the virtual node.

python benchmarks/frameworks.py PYTHON_WITH_TORCH [--runs 3] [--seconds 180]
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import pyarrow.parquet as pq

from hpctune.store.run_folder.reader import open_run

TRAIN = Path(__file__).parents[1] / "examples/pytorch/train.py"


def share_and_saving(command: list[str], seconds: float) -> tuple[float, float]:
    """The job is ended `seconds` after its imports, whose end Python itself reports."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"XDG_STATE_HOME": folder, "OMP_NUM_THREADS": "1", "PYTHONPROFILEIMPORTTIME": "1"}
        line = ["hpctune", "run", "--virtual-node", "--out", f"{folder}/run", "--", *command]
        with subprocess.Popen(
            line, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as job:
            imported_s, has_stepped = time.time(), False
            for printed in job.stdout or ():
                has_stepped = has_stepped or printed.startswith(b"step ")
                if printed.startswith(b"import time:") and not has_stepped:
                    imported_s = time.time()
                if has_stepped and time.time() > imported_s + seconds:
                    break
            else:
                raise SystemExit(f"{' '.join(command)} ended early")
            job.terminate()
            job.communicate()
        (record,) = open_run(Path(folder, "run")).records()
        rows = pq.read_table(f"{folder}/run/timeline").sort_by("time").to_pylist()
    ended_s = record.started_unix_s + record.runtime_s
    tuned = {";".join(each.path) for each in record.outcome.maps}
    changes = [(row["time"].timestamp(), row["region"]) for row in rows if row["rank"] == 0]
    tuned_s = sum(
        max(0.0, min(end_s, ended_s) - max(start_s, imported_s))
        for (start_s, region), (end_s, _) in pairwise([*changes, (ended_s, None)])
        if region in tuned
    )
    node = record.virtual
    assert node
    used_j = node.energy_j + node.unmetered_w * node.time_s
    untuned_j = node.untuned_energy_j + node.unmetered_w * node.untuned_time_s
    return tuned_s / (ended_s - imported_s), 1 - used_j / untuned_j


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=180)
    arguments = parser.parse_args()
    script = [str(TRAIN), "--steps", "100000000"]
    torchrun = [arguments.python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    commands = {
        "PyTorch alone": [arguments.python, *script],
        "Two workers under `torchrun`, each with a loader process": [*torchrun, *script, "--workers", "1"],
    }
    print("| Job | Share in tuned regions | Energy saved, by the node's own account |\n|---|--:|--:|")
    for name, command in commands.items():
        runs = [share_and_saving(command, arguments.seconds) for _ in range(arguments.runs)]
        columns = zip(*runs, strict=True)
        cells = [f"{statistics.median(each):.1%} ({min(each):.1%} to {max(each):.1%})" for each in columns]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
