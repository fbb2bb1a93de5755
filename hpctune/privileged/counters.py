"""A node's energy between two hooks, from the counters that run on while no hpctune is there."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from hpctune.hardware import devices, files
from hpctune.hardware.meters import nvml
from hpctune.hardware.meters.choice import COUNTERS, Choice, choose_meters
from hpctune.hardware.meters.meter import Meter
from hpctune.hardware.meters.missing import find_missing, find_parts
from hpctune.hardware.meters.plausible import ImplausibleError, counter_step_j
from hpctune.hardware.meters.series import DEAD_AFTER_S
from hpctune.hardware.roots import Roots
from hpctune.model.coverage import kind_of

FIRST_ANSWER_S = 1.0
READ_LIMIT_S = 4.0  # This covers all the meters, since any of their drivers can hang.


class Counter(Struct, frozen=True):
    joules: float


class CountedSpan(NamedTuple):
    end_s: float  # since boot
    counters: dict[str, Counter]  # at its end, by the meters' names
    energy_j: float | None
    covers: set[str]  # the kinds of meter behind that
    causes: list[str]  # one for each part that the energy lacks
    gpus_j: dict[str, float]  # the part of it that each NVIDIA GPU drew, by UUID


def measure_span(roots: Roots, before: Mapping[str, Counter], start_s: float) -> CountedSpan:
    try:
        choice, counters = devices.within(READ_LIMIT_S, lambda: _read_counters(roots))
    except OSError as error:
        return CountedSpan(_now_s(), {}, None, set(), [f"cannot read the meters ({files.reason(error)})"], {})
    end_s = _now_s()
    steps_j: dict[Meter, float] = {}
    lost: dict[Meter, OSError] = {}
    for meter in choice.meters:
        try:
            steps_j[meter] = _step_j(meter, before.get(meter.name), counters[meter.name], end_s - start_s)
        except ImplausibleError as why:
            lost[meter] = OSError(f"it was {why}")
    causes = [f"{part.cause}: {part.fix}" for part in find_missing(roots, find_parts(roots), choice)]
    causes += [f"{meter.name} is left out, as {lost[meter]}" for meter in choice.total if meter in lost]
    total = choice.without(lost).total
    energy_j = sum(steps_j[meter] for meter in total) if total else None
    gpus_j = {meter.uuid: joules for meter, joules in steps_j.items() if meter.uuid}
    return CountedSpan(end_s, counters, energy_j, {kind_of(meter.name) for meter in total}, causes, gpus_j)


def _now_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _read_counters(roots: Roots) -> tuple[Choice, dict[str, Counter]]:
    choice = choose_meters(roots, COUNTERS, FIRST_ANSWER_S)
    counters: dict[str, Counter] = {}
    failed: dict[Meter, OSError] = {}
    for meter in choice.meters:
        try:
            counters[meter.name] = _read_counter(meter)
        except (OSError, ValueError) as error:
            failed[meter] = OSError(files.reason(error))
        if meter.close:
            meter.close()
    return choice.without(failed), counters


def _read_counter(meter: Meter) -> Counter:
    if meter.restarts:
        raise OSError(f"its counter restarts between jobs, so {nvml.PERSISTENCE_FIX}")
    if (joules := meter.read().joules) is None:
        raise OSError("it gives only its power, and a hook needs an energy counter")
    return Counter(joules)


def _step_j(meter: Meter, before: Counter | None, after: Counter, seconds: float) -> float:
    if before is None:
        raise ImplausibleError("not read by the hook before")
    if after == before and seconds > DEAD_AFTER_S:
        raise ImplausibleError("stuck")
    return counter_step_j(meter, before.joules, after.joules, seconds)
