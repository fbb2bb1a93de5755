"""How much of a PyTorch run, after its imports, lies in tuned regions. The runs are on the virtual node.

python benchmarks/frameworks.py PYTHON_WITH_TORCH [--runs 3] [--seconds 180]
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from hpctune.store.run_folder.reader import open_run

TRAIN = Path(__file__).parents[1] / "examples/pytorch/train.py"


def tuned_share(command: list[str], seconds: float) -> float:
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
            ended_s = time.time()
            job.terminate()
            job.communicate()
        (record,) = open_run(Path(folder, "run")).records()
    tuned = {each.path for each in record.outcome.maps}
    tuned_s = sum(region.time_s for region in record.regions if region.path in tuned)
    # The job's end counts as well, unless it lies outside the record.
    ended_s = max(ended_s, record.started_unix_s + record.runtime_s)
    return tuned_s / (ended_s - imported_s)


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
    print("| Job | Share in tuned regions: median (range) |\n|---|--:|")
    for name, command in commands.items():
        shares = [tuned_share(command, arguments.seconds) for _ in range(arguments.runs)]
        print(f"| {name} | {statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%}) |")


if __name__ == "__main__":
    main()
