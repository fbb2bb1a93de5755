"""A step under `per-step`, on its first node: was the request honoured, and what did the step take?"""

import os
import re

from hpctune.config.run_options import RunOptions
from hpctune.config.site import read_site
from hpctune.hardware import files
from hpctune.hardware.knobs import axis_mhz, find_knobs
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.roots import Roots
from hpctune.hardware.watchdog import MARGIN
from hpctune.model.settings import Setting
from hpctune.policies.per_step import StepSeries
from hpctune.slurm.queries import ask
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
        self._looks: list[bool] = []

    def look(self) -> None:
        """Now and then, since Slurm takes its request back when the step ends."""
        self._looks.append(
            all(
                any(_holds(knob, 1000 * mhz) for knob in self._knobs[axis][:4])
                for axis, mhz in self._asked.items()
            )
        )

    def conclude(self, record: NodeRecord) -> str:
        """Stores the step, and says where the series stands. Slow: it may ask Slurm."""
        if not (case := self._options.case):
            return "per-step works only before a plain srun that asks for no frequency"
        if (
            record.exit_status
            or record.runtime_s < MIN_STEP_S
            or (record.account and record.account.suspended_s)
        ):
            return "per-step learns nothing from a step that fails, pauses or lasts under 2 s"
        is_first = self._options.restart == "discard"
        step = self._step(record, [] if is_first else step_series.load(case))
        step_series.add(case, step, afresh=is_first)
        if not step.honoured:
            return (
                f"Slurm did not apply {_clocks(self._asked)}: ask your site whether it honours such requests"
            )
        if not any(len(steps) > 1 for steps in step.steps_mhz.values()):
            return "the node shows no frequencies that Slurm could set"
        if not step.time_per_work_s:
            return "hpctune found nothing to count the program's progress by, so steps cannot be compared"
        return _standing(StepSeries(step_series.load(case), AXES), self._asked)

    def _step(self, record: NodeRecord, history: list[StepRecord]) -> StepRecord:
        floor_mhz = read_site().floor_mhz
        offered = {axis: axis_mhz(knobs, floor_mhz(axis)) for axis, knobs in self._knobs.items()}
        governors = [
            files.optional_line(k.max_path.with_name("scaling_available_governors"))
            for k in self._knobs["core"][:1]
        ]
        busy_s, (watts, meter) = sum(region.time_s for region in record.regions), _node_watts(record)
        # Slurm's limit hides the steps above it.
        earlier = next(
            (s for s in reversed(history) if self._asked and s.cpu_model == record.cpu_model), None
        )
        return StepRecord(
            node=record.node,
            cpu_model=record.cpu_model,
            steps_mhz=earlier.steps_mhz if earlier else offered,
            has_userspace=all("userspace" in listed or not listed for listed in governors),
            asked=self._asked,
            honoured=2 * sum(self._looks) >= len(self._looks),
            runtime_s=record.runtime_s,
            time_per_work_s={unit: busy_s / work for unit, work in record.work_done().items()},
            watts=watts,
            meter=meter,
        )


def _holds(knob: Knob, khz: int) -> bool:
    limit_khz, speed_khz = knob.read_cap_khz(), knob.read_speed_khz()
    set_khz = files.optional_number(knob.max_path.with_name("scaling_setspeed")) if knob.cpus else None
    is_shown = any(shown and shown <= 1.02 * khz for shown in (limit_khz, set_khz))
    if not knob.cpus:  # a GPU shows only what it delivers
        return bool(speed_khz and speed_khz <= 1.02 * khz)
    return is_shown and (speed_khz or 0) <= MARGIN * khz


def _node_watts(record: NodeRecord) -> tuple[float | None, str]:
    metered_s = record.runtime_s - (record.account.unmetered_s if record.account else 0.0)
    if record.energy_j and not record.energy_partial and metered_s > record.runtime_s / 2:
        sources = sorted({domain.source for domain in record.domains if domain.in_total})
        return record.energy_j / metered_s + record.power_offset_w, " and ".join(sources)
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    answer = ask(
        os.environ, "sstat", "--noheader", "--parsable2", "--format=ConsumedEnergyRaw", f"--jobs={step}"
    )
    if found := re.fullmatch(r"\s*([1-9]\d{0,14})\s*", answer or ""):
        return int(
            found[1]
        ) / record.node_count / record.runtime_s + record.power_offset_w, "Slurm's accounting"
    return None, ""


def _clocks(setting: Setting) -> str:
    return " and ".join(f"{axis} {mhz} MHz" for axis, mhz in setting.items()) or "the node's own clocks"


def _standing(series: StepSeries, asked: Setting) -> str:
    start = f"step {len(series.steps)} of this case ran at {_clocks(asked)}"
    effects = sorted(series.effects(), key=lambda effect: -effect.steps)[:MAX_EFFECTS_SHOWN]
    if not effects:
        return f"{start}; later steps will try lower ones"
    parts = [
        f"{_clocks(e.setting)} takes {e.time[0]:+z.1f} ±{e.time[1]:.1f}% time"
        + (f" and {e.energy[0]:+z.1f} ±{e.energy[1]:.1f}% energy" if e.energy else "")
        for e in effects
    ]
    unknown = "; with no energy reading, no saving is claimed" * (effects[0].energy is None)
    return f"{start}; estimated from the steps so far, {', '.join(parts)}{unknown}"
