"""From the user's options to the meters and knobs that a run holds, and the policy that moves them."""

import math
import os
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from hpctune.agent.power_log import PowerLog
from hpctune.config.run_options import RunOptions
from hpctune.config.site import read_site
from hpctune.hardware.allocation import job_site, site_fault
from hpctune.hardware.knobs import AXES, find_knobs
from hpctune.hardware.meters import Meters, open_meters
from hpctune.hardware.roots import Roots
from hpctune.hardware.session.acquisition import ONLY_GPUS, take_knobs
from hpctune.hardware.session.held_knobs import HeldKnobs
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice, Notify
from hpctune.model.settings import Grid, Setting
from hpctune.policies.choose import make_policy
from hpctune.policies.options import PolicyOptions
from hpctune.policies.policy import Policy
from hpctune.protocol.messages import Program
from hpctune.store import learned
from hpctune.store.learned.merging import case_of_command

WITHOUT_KNOBS = ("monitor", "per-step")
MAX_METER_LAG_S = 0.3  # A comparison takes four times the lag, so a slower meter gives too few of them.


def open_power_log(options: RunOptions, roots: Roots, start_s: float, notify: Notify) -> PowerLog:
    power = PowerLog(open_meters(roots, notify), options.power_offset, start_s)
    if roots.is_simulated and not options.virtual_node and power.meters.domains:
        notify(
            Notice("other", f"HPCTUNE_SYSFS_ROOT is set, so power comes from {roots.sysfs}, not from /sys.")
        )
    power.sample(time.monotonic())
    return power


def within_site_bound(options: RunOptions, roots: Roots, notify: Notify) -> RunOptions:
    with suppress(HpctuneError):  # Taking the knobs reports a faulty site file.
        limit = None if options.policy in WITHOUT_KNOBS else job_site(roots).max_slowdown
        if limit is not None and options.max_slowdown > limit:
            notify(Notice("other", f"this site caps --max-slowdown at {limit:g}%."))
            return replace(options, max_slowdown=limit)
    return options


def knobs_or_notice(
    options: RunOptions, roots: Roots, meters: Meters, job_id: str | None, notify: Notify, *, is_capped: bool
) -> HeldKnobs | None:
    if options.policy in WITHOUT_KNOBS:
        return None
    if fault := site_fault(roots):
        if not any(part.fix == fault for part in meters.missing):  # Otherwise the meters have said it.
            notify(Notice("not-tuning", f"{fault}."))
        return None
    try:
        return knobs_for(options, roots, meters, job_id, notify, is_capped)
    except HpctuneError as error:
        line = f"not tuning: {str(error).rstrip('.')}."
        if error.kind == "no-rights" and job_id and options.policy == "guarded":
            line += " `hpctune run --policy per-step -- srun ...` needs no rights."
        notify(Notice(error.kind or "not-tuning", line))
        return None


def knobs_for(
    options: RunOptions,
    roots: Roots,
    meters: Meters,
    job_id: str | None,
    notify: Notify,
    is_capped: bool = False,
) -> HeldKnobs | None:
    """Raises with the reason why there are none, unless the meters have given it."""
    axes = [name.strip().lower() for name in options.tune.split(",") if name.strip()] or list(AXES)
    if unknown := [name for name in axes if name not in AXES]:
        raise HpctuneError(f"--tune knows no clock called {unknown[0]!r}: use {', '.join(AXES)}")
    learns, partial = options.policy != "static", None
    if meters.own_gpus:
        if options.core_mhz or options.uncore_mhz:
            notify(Notice("knobs", f"{ONLY_GPUS}: for the processors' too, submit it with --exclusive."))
    elif learns and meters.choice.total:
        axes, partial = _measurable(roots, axes, meters, is_capped)
    knobs = take_knobs(roots, job_id, notify, axes, granted=options.virtual_node)
    if learns and not meters.choice.total:
        knobs.restore()
        return None
    if partial:  # Only now is it sure that anything is tuned.
        notify(partial)
    return knobs


def _measurable(
    roots: Roots, axes: list[str], meters: Meters, is_capped: bool
) -> tuple[list[str], Notice | None]:
    """The axes whose effect the meters can see, and the notice about any others."""
    source = meters.choice.total[0].source
    advice = "an administrator can open the processors' own counters to jobs with lend_energy in [site]"
    if meters.lag_s > MAX_METER_LAG_S and not is_capped:  # A slow meter is enough to hold a mean.
        raise HpctuneError(f"the only meter, {source}, is too slow to tell settings apart: {advice}")
    axes = [axis for axis in axes if axis != "gpu" or find_knobs(roots, axis)] or axes
    unseen = [axis for axis in axes if not meters.sees(AXES[axis].scope)]
    line = f"the only meter, {source}, does not see the {' or '.join(unseen)} clock: {advice}"
    if unseen == axes:
        raise HpctuneError(line)
    notice = Notice("knobs", f"tuning only in part: {line}.") if unseen else None
    return [axis for axis in axes if axis not in unseen], notice


def time_left_s(environ: Mapping[str, str]) -> float:
    """Until Slurm ends the job. It tells from version 23.02 on."""
    end = environ.get("SLURM_JOB_END_TIME", "")
    left_s = int(end) - time.time() if end.isdecimal() and len(end) < 12 else 0.0
    return left_s if left_s > 0 else math.inf


def policy_for(
    options: RunOptions, grid: Grid, leads: bool, program: Program | None, cpu_model: str, notify: Notify
) -> Policy:
    """Slow: it imports numpy and reads the shared file system."""
    stored = []
    try:
        if program and options.restart != "discard":
            build_ids = [program.build_id, *program.script_ids]
            stored = learned.load_for_command(build_ids, program.command, cpu_model, read_site().learned_dir)
    except HpctuneError as error:
        notify(Notice("storage", f"starting without what earlier runs learned: {error}"))
    same = case_of_command(stored, program.command) if program and options.policy == "guarded" else None
    given = Setting(core=options.core_mhz, uncore=options.uncore_mhz, gpu=options.gpu_mhz)
    choices = PolicyOptions(
        name=options.policy,
        max_slowdown_percent=options.max_slowdown,
        objective=options.objective,
        alpha=options.alpha,
        gamma=options.gamma,
        epsilon=options.epsilon,
        start=given,
        restart=options.restart,
        seed=random.getrandbits(31) if options.seed is None else options.seed,
        fixed=given,
        tuning_model=learned.read_tuning_model(Path(options.tuning_model), AXES)
        if options.tuning_model
        else {},
        case=options.case or (same.name if same else None),
        time_limit_s=time_left_s(os.environ),
    )
    return make_policy(choices, grid, leads, stored)
