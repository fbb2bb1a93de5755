"""Proves that each knob moves speed and power, and times how long a change takes."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from msgspec import Struct

from hpctune.doctor.bench import Bench, Point
from hpctune.doctor.check import Check
from hpctune.doctor.worker import Step
from hpctune.hardware.session.held_knobs import AxisError
from hpctune.hardware.session.watchdog import MARGIN
from hpctune.model.settings import Setting

LOAD_OF_AXIS = {"core": "compute", "uncore": "memory"}
# Top, bottom, bottom, top and so on: a drift in temperature or load then favours neither.
ORDER = (True, False, False, True, True, False, False, True)
# Every low point must lie this far under every high one. With no effect, 1 order in 70 would do so at all.
MIN_SPEED_DROP, MIN_POWER_DROP = 0.05, 0.02
SWITCHES = 9
GPU_SETTLE_S = 0.6
SWITCH_LIMIT_S = 0.1
STEPS_TO_JUDGE = 7
SLOW_SWITCH_MS = 10.0  # This is a tenth of the shortest region.


class AxisResult(Struct, frozen=True):
    """Ratios are those of the lowest frequency to the node's own."""

    axis: str
    low_mhz: int
    speed_ratio: float | None
    power_ratio: float | None
    moves_speed: bool
    moves_power: bool
    switch_down_ms: float | None  # from the start of the write until a thread runs at the new speed
    switch_up_ms: float | None


class GpuResult(Struct, frozen=True):
    """hpctune has no load of its own for a GPU, and an idle one sits at its lowest clock."""

    low_mhz: int
    delivered_mhz: tuple[int | None, int | None]  # at the node's own setting, and at the low one
    refusal: str = ""

    @property
    def follows(self) -> bool | None:
        """None where that cannot be told."""
        own, low = self.delivered_mhz
        return None if not (own and low) or own <= MARGIN * self.low_mhz else low <= MARGIN * self.low_mhz


class ProbeResult(Struct, frozen=True):
    passed: bool
    axes: list[AxisResult]
    points: list[Point]
    power_offset_w: float
    power_offset_source: str
    gpu: GpuResult | None = None


def probe_node(bench: Bench, seconds: float) -> ProbeResult:
    axes = [axis for axis in bench.held.grid.axes if axis.name in LOAD_OF_AXIS and len(axis.steps_mhz) > 1]
    results, points = [], []
    for axis in axes:
        settings = [Setting({axis.name: None if high else axis.steps_mhz[0]}) for high in ORDER]
        measured = bench.measure(LOAD_OF_AXIS[axis.name], settings, 0.9 * seconds / len(axes) / len(ORDER))
        results.append(_judge(bench, axis.name, axis.steps_mhz[0], measured))
        points += measured
    gpu = _probe_gpus(bench) if "gpu" in bench.held.knobs else None
    passed = bool(results or gpu) and all(result.moves_speed and result.moves_power for result in results)
    if gpu and (gpu.refusal or gpu.follows is False):
        passed = False
    return ProbeResult(passed, results, points, *bench.meters.power_offset(), gpu)


def _probe_gpus(bench: Bench) -> GpuResult:
    held, delivered = bench.held, []
    low_mhz = next(axis.steps_mhz[0] for axis in held.grid.axes if axis.name == "gpu")
    try:
        for mhz in (None, low_mhz):
            held.apply(Setting(gpu=mhz))
            held.settle()
            bench.sleep(GPU_SETTLE_S)
            delivered.append(max(knob.read_speed_khz() or 0 for knob in held.knobs["gpu"]) // 1000 or None)
        held.apply(Setting())
    except AxisError as error:
        return GpuResult(low_mhz, (None, None), str(error))
    return GpuResult(low_mhz, (delivered[0], delivered[1]))


def _gpu_check(gpu: GpuResult) -> Check:
    if gpu.refusal:
        return Check(
            "probe", "problem", f"The GPUs {gpu.refusal.partition(': run')[0]}.", "Check their driver."
        )
    summary = f"The GPUs took a limit of {gpu.low_mhz} MHz"
    if gpu.follows is None:
        fix = "Measure them under load: hpctune doctor --sweep gpu.csv -- ./your-program"
        return Check(
            "probe", "warning", f"{summary}, but are idle or show no clock, so its effect is not seen.", fix
        )
    summary += ", and went from {} to {} MHz.".format(*gpu.delivered_mhz)
    if gpu.follows:
        return Check("probe", "ok", summary)
    return Check("probe", "problem", summary, "Stop what else sets them.")


def _judge(bench: Bench, axis: str, low_mhz: int, points: list[Point]) -> AxisResult:
    speed_ratio, moves_speed = _effect([point.work_per_s for point in points], MIN_SPEED_DROP)
    power_ratio, moves_power = _effect([point.watts for point in points], MIN_POWER_DROP)
    down_ms, up_ms = _time_switches(bench, axis, low_mhz) if moves_speed else (None, None)
    return AxisResult(axis, low_mhz, speed_ratio, power_ratio, moves_speed, moves_power, down_ms, up_ms)


def _effect(values: list[float | None], min_drop: float) -> tuple[float | None, bool]:
    highs = [value for value, high in zip(values, ORDER, strict=True) if value and high]
    lows = [value for value, high in zip(values, ORDER, strict=True) if value and not high]
    if len(highs) + len(lows) < len(ORDER):
        return None, False
    return median(lows) / median(highs), max(lows) < min(highs) * (1 - min_drop)


def _time_switches(bench: Bench, axis: str, low_mhz: int) -> tuple[float | None, float | None]:
    """One thread times short steps of work across a write, as a rank would meet it."""
    allowed = os.sched_getaffinity(0)
    served = (
        (cpu, group)
        for group, cpus in enumerate(bench.held.groups[axis])
        for cpu in allowed & (cpus or allowed)
    )
    cpu, group = min(served, default=(min(allowed), 0))
    write = partial(bench.held.set, axis, group)
    os.sched_setaffinity(0, {cpu})
    try:
        step = bench.make_step(LOAD_OF_AXIS[axis])
        write(low_mhz)
        slow_s = _settled_step_s(bench, step)
        write(None)
        fast_s = _settled_step_s(bench, step)
        if fast_s > slow_s * (1 - MIN_SPEED_DROP):
            return None, None  # One thread alone does not feel this knob.
        border_s = (fast_s + slow_s) / 2
        downs, ups = [], []
        for _ in range(SWITCHES):
            downs.append(_delay_s(bench, step, partial(write, low_mhz), lambda step_s: step_s > border_s))
            ups.append(_delay_s(bench, step, partial(write, None), lambda step_s: step_s < border_s))
    finally:
        os.sched_setaffinity(0, allowed)
    return 1000 * median(downs), 1000 * median(ups)


def _timed_steps(bench: Bench, step: Step, duration_s: float) -> Iterator[tuple[float, float]]:
    """The start and length of each step."""
    start_s = bench.clock()
    end_s = start_s + duration_s
    while start_s < end_s:
        step()
        now_s = bench.clock()
        yield start_s, now_s - start_s
        start_s = now_s


def _settled_step_s(bench: Bench, step: Step) -> float:
    lengths_s = [length_s for _, length_s in _timed_steps(bench, step, 2 * SWITCH_LIMIT_S)]
    return median(lengths_s[-max(len(lengths_s) // 4, 1) :])


def _delay_s(bench: Bench, step: Step, write: Callable[[], None], is_new: Callable[[float], bool]) -> float:
    written_s = bench.clock()
    write()
    run: deque[float] = deque()
    for start_s, length_s in _timed_steps(bench, step, SWITCH_LIMIT_S):
        if not is_new(length_s):
            run.clear()
            continue
        run.append(start_s)
        if len(run) == STEPS_TO_JUDGE:
            return run[0] - written_s
    return SWITCH_LIMIT_S


def probe_checks(result: ProbeResult) -> Iterator[Check]:
    if result.gpu:
        yield _gpu_check(result.gpu)
    elif not result.axes:
        yield Check(
            "probe",
            "problem",
            "No clock has two frequencies to choose from.",
            "Lower the floors in the [site] table.",
        )
    for axis in result.axes:
        power = (
            "power was not measured" if axis.power_ratio is None else f"{axis.power_ratio:.0%} of the power"
        )
        summary = (
            f"With the {axis.axis} at {axis.low_mhz} MHz: {axis.speed_ratio or 0:.0%} of the speed, {power}."
        )
        if not axis.moves_speed:
            fix = (
                "Probe an idle node. In the firmware's set-up, give the operating system control of "
                "frequency, and stop daemons that set it, such as tuned."
            )
            yield Check("probe", "problem", f"{summary} The frequency limit has no clear effect.", fix)
        elif not axis.moves_power:
            yield Check("probe", "problem", f"{summary} The meters do not follow.", "See `meters` above.")
        elif axis.switch_down_ms is None or axis.switch_up_ms is None:
            yield Check("probe", "ok", summary)
        else:
            summary += f" A switch takes {axis.switch_down_ms:.2f} ms down and {axis.switch_up_ms:.2f} ms up."
            if max(axis.switch_down_ms, axis.switch_up_ms) > SLOW_SWITCH_MS:
                fix = "Short regions will gain little. As root: cpupower frequency-set -g performance"
                yield Check("probe", "warning", summary, fix)
            else:
                yield Check("probe", "ok", summary)
    if result.power_offset_source == "measured" and result.power_offset_w:
        yield Check("probe", "ok", f"The rest of the node draws {result.power_offset_w:.0f} W, as measured.")
