"""In the guest: an ordinary user's commands, between the shipped hooks."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.kernel.nodes import DRIVER, NOBODY, RealNode

SCRIPTS = Path(__file__).parents[2] / "slurm"
SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": str(NOBODY), "SLURM_JOB_CPUS_PER_NODE": "2"}
SHOW_LIMITS = (
    "cat /sys/devices/system/cpu/cpufreq/*/scaling_max_freq /sys/devices/system/cpu/intel_*/*/max_freq_khz"
)


def install(site=""):
    Path("/etc/hpctune").mkdir(exist_ok=True)
    Path("/etc/hpctune/config.toml").write_text(
        f"[site]\nlend_energy = true\nallow_perf_events = true\n{site}"
    )


def hook(name):
    done = subprocess.run([SCRIPTS / f"{name}.sh"], env=os.environ | SLURM, capture_output=True, text=True)
    return done.stderr


def spent_j():
    return int((DRIVER / "spent_uj").read_text()) / 1e6


def job(script, bounds=(60, 40), kill_after_line=False):
    """Gives the script's output, the hooks' log, the joules spent, and the node's state at three times."""
    (node := RealNode()).reset()
    install()
    for name, percent in zip(("core_bound", "uncore_bound"), bounds, strict=True):
        (DRIVER / name).write_text(str(percent))
    os.chown(work := tempfile.mkdtemp(), NOBODY, NOBODY)
    before, log, start_j = node.state(), hook("prolog"), spent_j()
    with subprocess.Popen(
        ["sh", "-ec", script],
        env=os.environ | SLURM | {"HOME": work},
        cwd=work,
        stdout=subprocess.PIPE,
        text=True,
        user=NOBODY,
        group=NOBODY,
    ) as shell:
        output = shell.stdout.readline() if kill_after_line else shell.stdout.read()
        if kill_after_line:
            _kill_the_users_processes()
    joules, left = spent_j() - start_j, node.state()
    log += hook("epilog")
    records = [json.loads(path.read_text()) for path in Path(work).glob("*/nodes/*.json")]
    states = {"before": before, "left": left, "after": node.state()}
    return {"output": output, "log": log, "joules": joules, "records": records, **states}


def _kill_the_users_processes():
    """All are stopped first, so that none can restore the node for another."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if process.stat().st_uid == NOBODY:
                    os.kill(int(process.name), number)
