"""In the guest: an ordinary user's commands, between the shipped hooks."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from hpctune.hardware.meters import amd_hsmp
from hpctune.hardware.session.acquisition import take_knobs
from hpctune.model.settings import Setting
from tests.kernel import sequences
from tests.kernel.nodes import DRIVER, NOBODY, RealNode

SCRIPTS = Path(__file__).parents[2] / "slurm"
SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": str(NOBODY), "SLURM_JOB_CPUS_PER_NODE": "2"}
NO_PROBES = "--sampler=ptrace"  # QEMU runs a page that holds a breakpoint thirty times slower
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


def through_hsmp():
    """The boost limits and the fabric's state: before, while a user holds them, and after the epilog."""
    (node := RealNode()).reset()
    settings = "set_boost_limit = true\nfabric_mhz = [1800, 1600, 1200]\nfabric_own = 'auto'"
    (DRIVER / "boost_mhz").write_text("65535,2800")

    def state():
        return [(DRIVER / name).read_text().strip() for name in ("boost_mhz", "fabric_state")]

    def tune():
        held = take_knobs(node.roots, "7", print)
        held.apply(Setting(core=2150, uncore=1600))
        held.settle()
        Path("/tmp/held").write_text(json.dumps(state()))

    before = state()
    sequences.hook(node, "prolog", settings)
    node.run_and_kill(tune)
    log = sequences.hook(node, "epilog", settings)
    meters = [meter.read().watts for meter in amd_hsmp.find(node.roots)]
    return before, json.loads(Path("/tmp/held").read_text()), state(), meters, log


def steps_under_slurm(program, count):
    """A user with no rights runs one step after another. Gives the closing lines, and the node's state."""
    from tests.support.slurm import cluster

    (node := RealNode()).reset()
    for name, percent in (("core_bound", 0), ("uncore_bound", 0)):
        (DRIVER / name).write_text(str(percent))
    Path("/etc/hpctune/config.toml").unlink(missing_ok=True)
    Path("/proc/sys/kernel/perf_event_paranoid").write_text("2")
    node.counter.chmod(0o444)
    os.chown(work := tempfile.mkdtemp(), NOBODY, NOBODY)
    with cluster({"TaskPlugin": "task/affinity", "MessageTimeout": 100}) as slurm:
        options = {"user": NOBODY, "group": NOBODY, "cwd": work, "env": {"HOME": work}, "timeout": 600}
        line = (
            "hpctune",
            "run",
            "--policy",
            "per-step",
            "--max-slowdown",
            60,
            NO_PROBES,
            "--",
            "srun",
            "-wn1",
            "-c2",
        )
        said = [slurm.run(*line, program, **options).stderr for _ in range(count)]
    node.counter.chmod(0o400)
    Path("/proc/sys/kernel/perf_event_paranoid").write_text("3")
    return said, (node.limit(0).parent / "scaling_governor").read_text().strip(), node.limits(0)
