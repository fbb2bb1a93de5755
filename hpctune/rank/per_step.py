"""`hpctune run --policy per-step -- srun ...`: asks Slurm for the frequencies that earlier steps point to."""

import os
import re
import zlib
from functools import partial

from msgspec.structs import replace

from hpctune.config.run_options import RunOptions
from hpctune.config.site import read_site
from hpctune.model.errors import HpctuneError
from hpctune.model.settings import OWN_SETTING, Setting
from hpctune.policies.options import OBJECTIVES
from hpctune.protocol.stderr import say
from hpctune.slurm.configuration import read_configuration
from hpctune.slurm.launchers import line
from hpctune.slurm.queries import ask, joules_per_node
from hpctune.store import step_series
from hpctune.store.step_series import StepRecord

OWN_REQUESTS = {"core": ("--cpu-f", "SLURM_CPU_FREQ_REQ"), "gpu": ("--gpu-f", "SLURM_GPU_FREQ")}
IGNORED_STEPS = 2  # After so many, a site is taken to ignore all requests.
DEFAULT_GOVERNORS = "OnDemand,Performance,UserSpace"  # of CpuFreqGovernors, by slurm.conf(5)


def plan_step(command: list[str], options: RunOptions) -> tuple[list[str], RunOptions]:
    """The line with Slurm's flags, and the options that tell its ranks what was asked."""
    start, search_path = line.skip_prefixes(command, os.environ.get("PATH"))
    is_srun = os.path.basename("".join(command[start : start + 1])) == "srun"
    programs = line.find_programs(command, search_path) if is_srun and ":" not in command else None
    if not programs:
        return command, options
    flags = command[start + 1 : programs[0]]
    if _user_asks_for_clocks(flags):
        return command, replace(options, case=None)
    shape = [
        *command[start + 1 :],
        *(os.environ.get(f"SLURM_{name}", "") for name in ("NTASKS", "JOB_NUM_NODES")),
    ]
    name = options.case or f"{zlib.crc32(os.fsencode(repr(shape))):08x}"
    case = f"{os.path.basename(command[programs[0]])} {name}".encode(errors="replace").decode()
    try:
        history = [] if options.restart == "discard" else step_series.load(case)
        asked = Setting(core=options.core_mhz, gpu=options.gpu_mhz) or _choose(history, options)
        words = _slurm_flags(asked, history)
    except (OSError, HpctuneError) as error:
        say(f"asking for no frequency: {error}")
        asked, words = OWN_SETTING, []
    options = replace(options, case=case, core_mhz=asked.get("core"), gpu_mhz=asked.get("gpu"))
    return [*command[: start + 1], *words, *command[start + 1 :]], options


def _user_asks_for_clocks(flags: list[str]) -> bool:
    return any(
        os.environ.get(variable) or any(word.startswith(flag) for word in flags)
        for flag, variable in OWN_REQUESTS.values()
    )


def _choose(history: list[StepRecord], options: RunOptions) -> Setting:
    from hpctune.policies.per_step import StepSeries  # Only this needs numpy.

    tried = [step.honoured for step in history if step.asked][-IGNORED_STEPS:]
    if len(tried) == IGNORED_STEPS and not any(tried):
        raise HpctuneError("this site ignores the requests. Give --restart discard to try again.")
    axes = [axis for axis in OWN_REQUESTS if axis in options.tune.lower() or not options.tune]
    cap = read_site().max_slowdown
    bound = options.max_slowdown if cap is None else min(cap, options.max_slowdown)
    history = step_series.with_accounting(history, partial(joules_per_node, os.environ))
    return StepSeries(history, axes).choose(bound, OBJECTIVES[options.objective]) if history else OWN_SETTING


def _slurm_flags(asked: Setting, history: list[StepRecord]) -> list[str]:
    words = [f"--gpu-freq={asked['gpu']},memory=high"] if "gpu" in asked else []
    if "core" not in asked:
        return words
    # srun refuses to start a step with a governor that the site does not allow.
    settings = ask(os.environ, "scontrol", "show", "config") or read_configuration(os.environ)
    listed = re.search(r"(?i)\bCpuFreqGovernors\s*=(.*)", settings)
    allowed, khz = (listed[1] if listed else DEFAULT_GOVERNORS).lower(), 1000 * asked["core"]
    if "userspace" in allowed and (not history or history[-1].has_userspace):
        return [f"--cpu-freq={khz}", *words]
    if "performance" in allowed:
        return [f"--cpu-freq=low-{khz}:performance", *words]
    raise HpctuneError("this site's CpuFreqGovernors allows no governor that can hold one.")
