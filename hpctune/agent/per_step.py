"""A step under `per-step`, on its first node: was the request honoured, and what did the step take?"""

import os
from functools import partial
from statistics import median_low

from hpctune.config.run_options import RunOptions
from hpctune.config.site import read_site
from hpctune.hardware import files
from hpctune.hardware.knobs import axis_mhz, find_knobs
from hpctune.hardware.knobs.knob import STEP_KHZ, Knob
from hpctune.hardware.roots import Roots
from hpctune.hardware.session.watchdog import MARGIN
from hpctune.model.outcome import NO_FREQUENCIES, NO_PLAIN_SRUN, NO_PROGRESS, NOT_APPLIED
from hpctune.model.settings import Setting
from hpctune.policies.per_step import StepSeries
from hpctune.slurm.queries import joules_per_node
from hpctune.store import step_series
from hpctune.store.records import NodeRecord
from hpctune.store.step_series import StepRecord

AXES = ("core", "gpu")
MIN_STEP_S = 2.0
MAX_EFFECTS_SHOWN = 4


class StepWatch:
    def __init__(self, roots: Roots, options: RunOptions, cpus: frozenset[int]) -> None:
        self._options, self._asked = options, Setting(core=options.core_mhz, gpu=options.gpu_mhz)
        self._knobs = {
            axis: [knob for knob in find_knobs(roots, axis) if not knob.cpus or knob.cpus & cpus]
            for axis in AXES
        }
        self._seen_khz: dict[str, list[int | None]] = {axis: [] for axis in self._asked}

    def look(self) -> None:
        """Now and then, since Slurm takes its request back when the step ends."""
        for axis, mhz in self._asked.items():
            clocks = (_clock_in_force(knob, 1000 * mhz) for knob in self._knobs[axis][:4])
            self._seen_khz[axis].append(min(filter(None, clocks), default=None))

    def _applied(self, history: list[StepRecord]) -> Setting | None:
        """The clocks that held for most of the step. None if one of them stayed at the node's own value.

        Where a driver lists no frequencies, Slurm makes 64 equal steps between the limits, and rounds up.
        """
        own = next((step.steps_mhz for step in reversed(history) if not step.asked), {})
        applied = {}
        for axis, looks in self._seen_khz.items():
            offered_khz = [khz for knob in self._knobs[axis][:1] for khz in knob.steps_khz]
            top_khz = max([1000 * mhz for mhz in own.get(axis, ())] or offered_khz, default=0)
            lowered = [khz for khz in looks if khz and (khz < top_khz or khz <= 1000 * self._asked[axis])]
            if not lowered or 2 * len(lowered) < len(looks):
                return None
            applied[axis] = median_low(lowered) // 1000
        return Setting(applied)

    def conclude(self, record: NodeRecord) -> str:
        """Stores the step, and says where the series stands. Slow: it may ask Slurm."""
        if not (case := self._options.case):
            return NO_PLAIN_SRUN
        if (
            record.ending != "completed"
            or record.runtime_s < MIN_STEP_S
            or (record.account and record.account.suspended_s)
        ):
            if not any(self._knobs.values()):
                return NO_FREQUENCIES
            return "per-step learns nothing from a step that fails, pauses or lasts under 2 s"
        is_first = self._options.restart == "discard"
        step = self._step(record, [] if is_first else step_series.load(case))
        step_series.add(case, step, afresh=is_first)
        if not step.honoured:
            return f"{NOT_APPLIED} {_clocks(self._asked)}: ask your site whether it honours such requests"
        if not any(len(steps) > 1 for steps in step.steps_mhz.values()):
            return NO_FREQUENCIES
        if not step.time_per_work_s:
            return NO_PROGRESS
        history = step_series.with_accounting(step_series.load(case), partial(joules_per_node, os.environ))
        return _standing(StepSeries(history, AXES), step.asked)

    def _step(self, record: NodeRecord, history: list[StepRecord]) -> StepRecord:
        floor_mhz = read_site().floor_mhz
        offered = {axis: axis_mhz(knobs, floor_mhz(axis)) for axis, knobs in self._knobs.items()}
        governors = [
            files.optional_line(k.max_path.with_name("scaling_available_governors"))
            for k in self._knobs["core"][:1]
        ]
        busy_s = sum(region.time_s for region in record.regions)
        watts, meter = _node_watts(record)
        # Slurm's limit hides the steps above it.
        earlier = next(
            (s for s in reversed(history) if self._asked and s.cpu_model == record.cpu_model), None
        )
        steps_mhz = earlier.steps_mhz if earlier else offered
        applied = self._applied(history)
        if applied and applied.get("core", 0) - self._asked.get("core", 0) >= STEP_KHZ // 1000:
            # Slurm goes no lower than the minimum that it found at its start, so we stop asking for less.
            steps_mhz = steps_mhz | {
                "core": tuple(m for m in steps_mhz.get("core", ()) if m >= applied["core"])
            }
        slurm_step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
        return StepRecord(
            node=record.node,
            cpu_model=record.cpu_model,
            steps_mhz=steps_mhz,
            has_userspace=all("userspace" in listed or not listed for listed in governors),
            asked=applied or self._asked,
            honoured=applied is not None,
            runtime_s=record.runtime_s,
            time_per_work_s={unit: busy_s / work for unit, work in record.work_done().items()},
            watts=watts,
            meter=meter,
            slurm_step=slurm_step if watts is None and slurm_step.replace(".", "").isdecimal() else "",
            offset_w=record.power_offset_w,
        )


def _clock_in_force(knob: Knob, asked_khz: int) -> int | None:
    """None where the clock runs faster than its limit says."""
    speed_khz = knob.read_speed_khz()
    if not knob.cpus:  # A GPU shows only what it delivers.
        return asked_khz if speed_khz and speed_khz <= 1.02 * asked_khz else None
    set_khz = files.optional_number(knob.max_path.with_name("scaling_setspeed"))
    limit_khz = min(filter(None, (knob.read_cap_khz(), set_khz)), default=None)
    return limit_khz if limit_khz and (speed_khz or 0) <= MARGIN * limit_khz else None


def _node_watts(record: NodeRecord) -> tuple[float | None, str]:
    metered_s = record.runtime_s - (record.account.unmetered_s if record.account else 0.0)
    if record.energy_j and not record.lacks_job_energy and metered_s > record.runtime_s / 2:
        sources = sorted({domain.source for domain in record.domains if domain.in_total})
        return record.energy_j / metered_s + record.power_offset_w, " and ".join(sources)
    return None, ""


def _clocks(setting: Setting) -> str:
    return " and ".join(f"{axis} {mhz} MHz" for axis, mhz in setting.items()) or "the node's own clocks"


def _standing(series: StepSeries, asked: Setting) -> str:
    start = f"step {len(series.steps)} of this case ran at {_clocks(asked)}"
    effects = sorted(series.effects(), key=lambda effect: -effect.steps)[:MAX_EFFECTS_SHOWN]
    if not effects:
        return f"{start}; later steps will try lower ones"
    # Slurm's accounting may not have the latest steps yet, and the prior alone is no estimate.
    has_energy = {bool(step.asked and step.honoured) for step in series.steps if step.watts} == {True, False}
    parts = [
        f"{_clocks(e.setting)} takes {e.time[0]:+z.1f} ±{e.time[1]:.1f}% time"
        + (f" and {e.energy[0]:+z.1f} ±{e.energy[1]:.1f}% energy" if e.energy and has_energy else "")
        for e in effects
    ]
    unknown = "" if has_energy else "; with no energy reading, no saving is claimed"
    return f"{start}; estimated from the steps so far, {', '.join(parts)}{unknown}"
