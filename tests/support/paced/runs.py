"""Runs a paced program on its own node, and sets the truth beside hpctune's claim."""

import contextlib
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.jobs import as_json, compile_c, run, wrap
from tests.support.paced import model
from tests.support.slurm import wait_for

# docs/benchmarks/live-tuning.md describes them.
PROGRAMS = (
    "tidy",
    "jumping",
    "waiting",
    "phases",
    "rebuilds",
    "long-steps",
)
TOOLS = "mpicc", "mpirun", "taskset"
BOUND_PERCENT = 5
_CPU = "devices/system/cpu"
_UNCORE = f"{_CPU}/intel_uncore_frequency/package_00_die_00"
_PACKAGE = "class/powercap/intel-rapl:0"


class Truth(NamedTuple):
    """In percent. These are the clocks' effects alone."""

    saving: float
    slowdown: float
    best_saving: float

    def with_overhead(self, percent):
        """As if that share of the job's time had gone to other work, at the job's mean power."""
        longer = 1 / (1 - percent / 100)
        return self._replace(
            saving=100 - (100 - self.saving) * longer, slowdown=(100 + self.slowdown) * longer - 100
        )


def ranks_of(program):
    """The fewest that it needs."""
    return 2 if program == "waiting" else 1


@contextlib.contextmanager
def paced_launch(home, program, seconds, cpus, seed=0, flags=(), firmware_w=None):
    """Gives the launch line and its environment, while the node runs. The firmware's cap has the offset."""
    job = compile_c(Path(__file__).with_name("job.c"), home, "-falign-functions=64", compiler="mpicc")
    environment = os.environ | {
        "HPCTUNE_SYSFS_ROOT": str(home / "sys"),
        "HPCTUNE_DEV_ROOT": str(home / "dev"),
        "HPCTUNE_RUN_DIR": str(home / "run"),
        "XDG_STATE_HOME": str(home / "state"),
    }
    hpctune = wrap(home / "out", "--power-offset", model.UNMETERED_W, *flags)
    rank_command = *hpctune, job, home / "shared", program, seconds, seed
    ranks = [word for cpu in cpus for word in (":", "-n", 1, "taskset", "-c", cpu, *rank_command)]
    with _node(home, cpus, firmware_w):
        yield ["mpirun", "--allow-run-as-root", "--bind-to", "none", *map(str, ranks[1:])], environment


def run_paced(home, program, seconds, cpus, seed=0, flags=(), firmware_w=None):
    """One rank on each of `cpus`, as a first run. Returns the truth and the report; `home` keeps the run."""
    with paced_launch(home, program, seconds, cpus, seed, flags, firmware_w) as (line, environment):
        result = run(*line, env=environment)
    assert result.returncode == 0, result.stderr
    return _truth([json.loads(line) for line in result.stdout.splitlines()]), as_json("report", home / "out")


def mean_powers_w(home, seconds):
    """The node's true power, with the offset, in every span of that length. The spans start 0.1 s apart."""
    times_s, joules = np.loadtxt(home / "power", ndmin=2).T
    starts_s = times_s[times_s < times_s[-1] - seconds]
    return (
        np.interp(starts_s + seconds, times_s, joules) - joules[: len(starts_s)]
    ) / seconds + model.UNMETERED_W


def _truth(ranks):
    seconds, joules, top_joules, lost_s = (
        ranks[0][key] for key in ("seconds", "joules", "top_joules", "lost_s")
    )
    # A rank spends the lost time in its own slowed work, or else waiting for the other's.
    top_w = [model.package_w(activity, *model.TOP) for activity in (*model.KERNELS, "wait")]
    lost_j = np.mean([np.dot([*rank["extra_s"], lost_s - sum(rank["extra_s"])], top_w) for rank in ranks])
    untuned_j = top_joules - lost_j + model.UNMETERED_W * (seconds - lost_s)
    parts = list(zip(*(rank["work_s"] for rank in ranks), strict=True))
    return Truth(
        saving=float(100 * (1 - (joules + model.UNMETERED_W * seconds) / untuned_j)),
        slowdown=100 * lost_s / (seconds - lost_s),
        best_saving=model.best_saving_percent(parts, BOUND_PERCENT),
    )


@contextlib.contextmanager
def _node(home, cpus, firmware_w):
    sysfs = home / "sys"
    _lay_out(sysfs, cpus)
    (home / "shared").write_bytes(bytes(4096))
    (home / "model").write_bytes(model.table())
    counter = sysfs / _PACKAGE / "energy_uj"
    files = [home / "shared", home / "model", counter, sysfs / _UNCORE / "max_freq_khz"]
    for cpu in cpus:
        files += [sysfs / _CPU / f"cpufreq/policy{cpu}/scaling_{name}_freq" for name in ("max", "cur")]
    limit = {"FIRMWARE_LIMIT_W": str(firmware_w - model.UNMETERED_W)} if firmware_w else {}
    command = [compile_c(Path(__file__).with_name("node.c"), home), *files]
    with open(home / "power", "w") as power, subprocess.Popen(command, stdout=power, env=limit) as node:
        try:
            wait_for(lambda: int(counter.read_text()), "the paced node")
            yield
        finally:
            node.kill()


def _lay_out(sysfs, cpus):
    """A node of one package, which has only the job's CPUs."""
    folders = {
        _CPU: {"online": ",".join(map(str, cpus))},
        _PACKAGE: {"name": "package-0", "energy_uj": 0, "max_energy_range_uj": 2**48},
        _UNCORE: {},
    }
    for prefix in "", "initial_":
        folders[_UNCORE][f"{prefix}min_freq_khz"] = model.UNCORE_MHZ[0] * 1000
        folders[_UNCORE][f"{prefix}max_freq_khz"] = model.UNCORE_MHZ[-1] * 1000
    for cpu in cpus:
        folders[f"{_CPU}/cpu{cpu}/topology"] = {"physical_package_id": 0, "die_id": 0, "core_id": cpu}
        policy = {"scaling_driver": "intel_pstate", "scaling_governor": "performance"}
        policy |= dict.fromkeys(("related_cpus", "affected_cpus"), cpu)
        policy |= dict.fromkeys(("cpuinfo_min_freq", "scaling_min_freq"), model.CORE_MHZ[0] * 1000)
        for name in "cpuinfo_max_freq", "scaling_max_freq", "scaling_cur_freq":
            policy[name] = model.CORE_MHZ[-1] * 1000
        folders[f"{_CPU}/cpufreq/policy{cpu}"] = policy
    for folder, files in folders.items():
        (sysfs / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (sysfs / folder / name).write_text(f"{value}\n")
