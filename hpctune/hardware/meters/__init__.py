"""A node's power and energy. A back end is a module with a `find`, named in `choice.BACK_ENDS`."""

from contextlib import suppress
from functools import partial

from hpctune.hardware import allocation
from hpctune.hardware.meters import missing, nvml
from hpctune.hardware.meters.background import MIN_PERIOD_S
from hpctune.hardware.meters.choice import Choice, choose_meters
from hpctune.hardware.meters.meter import Meter, Scope
from hpctune.hardware.meters.series import Series
from hpctune.hardware.roots import Roots
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice, Notify
from hpctune.model.settings import AxisScope
from hpctune.store.records import Domain

PLATFORM_LAG_S = 2.0  # Firmware averages over seconds, whatever the rate of its readings.
MIN_COMPARISON_S = 5.0  # A platform meter is compared with the others for at least this long.
THROTTLED = (
    "heat or firmware throttled a GPU, so no clocks were compared at those times: "
    "if this recurs, have the node's cooling and power supply checked."
)
# The meters that show what a knob does.
_WHOLE = {Scope.NODE, Scope.PLATFORM, Scope.MODULE}
SEEN_BY: dict[AxisScope, set[Scope]] = {
    "cpu": {*_WHOLE, Scope.PACKAGE},
    "package": {*_WHOLE, Scope.PACKAGE},
    "device": {*_WHOLE, Scope.GPU},
}


class Meters:
    """All the readable meters of a node. Energy counts from the first call that is given a time."""

    def __init__(
        self, roots: Roots, choice: Choice, notify: Notify, own_gpus: allocation.OwnGpus | None = None
    ) -> None:
        self.own_gpus = own_gpus  # On a shared node, only these are metered.
        self.gaps = 0  # how often the total has been unfit to compare settings by
        self._roots, self._first_choice, self._notify = roots, choice, notify
        self._parts = missing.find_parts(roots)
        self._series = [Series(meter) for meter in choice.meters]
        self._silent: list[Meter] = []
        platform = [series for series in self._series if series.meter.scope is Scope.PLATFORM]
        self._platform = [series for series in platform if series.meter.source == platform[0].meter.source]
        self._sampled_s: float | None = None
        self._reported: set[Series] = set()
        self._has_reported_throttle = False
        self._adopt(choice)

    def _adopt(self, choice: Choice) -> None:
        self.choice = choice
        if self.own_gpus:
            self.missing = missing.find_missing_own_gpus(self._roots, len(self.own_gpus.uuids), choice)
            host_w = self.own_gpus.node_share * self._host_w()
            self._estimated_offset_w = host_w + sum(part.watts for part in self.missing)
        else:
            self.missing = missing.find_missing(self._roots, self._parts, choice)
            self._estimated_offset_w = missing.estimate_offset_w(self._parts, choice, self.missing)
        self.domains = [Domain(m.name, m.source, m in choice.total) for m in self._first_choice.meters]
        self._total = [series for series in self._series if series.meter in choice.total]
        self._excess_j = self._compared_s = 0.0

    def _host_w(self) -> float:
        with suppress(HpctuneError):  # Whoever takes the knobs reports a faulty site file.
            if host_w := allocation.job_site(self._roots).host_watts:
                return host_w
        return missing.estimate_host_w(self._parts)

    @property
    def throttled_until_s(self) -> float | None:
        """When the latest throttle of a GPU ended, at the latest. It may last until the next reading."""
        seen_s = [series.throttled_at_s for series in self._series if series.throttled_at_s is not None]
        return max(seen_s) + 2 * MIN_PERIOD_S if seen_s else None

    @property
    def partial(self) -> bool:
        """Whether the total lacks a part of the node, or a stretch of time."""
        return bool(self._total and self.missing) or not self._has_lost_nothing

    @property
    def lacks_only_others_gpus(self) -> bool:
        """Such a total is partial for the node, but holds all that the job drew."""
        return self.partial and self._has_lost_nothing and not any(part.is_the_jobs for part in self.missing)

    @property
    def _has_lost_nothing(self) -> bool:
        return not any(series.fault for series in self._total)

    @property
    def lag_s(self) -> float:
        """How long the total takes to show a change of power."""
        lags_s = []
        for meter in self.choice.total:
            if meter.scope is Scope.PLATFORM:
                lags_s.append(PLATFORM_LAG_S)
            else:
                lags_s.append(meter.period_s + MIN_PERIOD_S if meter.blocks else meter.period_s)
        return max(lags_s, default=0.0)

    def sees(self, scope: AxisScope) -> bool:
        return any(meter.scope in SEEN_BY[scope] for meter in self.choice.total)

    def energy_j(self, now_s: float) -> float | None:
        self._update(self._total, now_s)
        return self.total_j

    @property
    def total_j(self) -> float | None:
        """As of the latest reading. None with no meter, and until one has moved."""
        if not any(series.has_moved for series in self._total):
            return None
        return sum(series.energy_j for series in self._total)

    def sample(self, now_s: float) -> list[tuple[str, float | None]]:
        """Each domain's mean watts since the last call, None for a gap. The first call only starts."""
        self._update(self._series, now_s)
        watts = {series: series.sample() for series in self._series}
        previous_s, self._sampled_s = self._sampled_s, now_s
        if previous_s is None:
            return []
        self._compare(watts, now_s - previous_s)
        if self.throttled_until_s is not None and not self._has_reported_throttle:
            self._has_reported_throttle = True
            self._notify(Notice("other", THROTTLED))
        for series in self._series:
            if series.fault and series not in self._reported:
                self._reported.add(series)
                effect = "its power has gaps" if series.has_moved else "its energy is not counted"
                line = (
                    f"the meter {series.meter.name} ({series.meter.source}) was {series.fault}, so {effect}: "
                    "run `hpctune doctor --probe` on that node."
                )
                self._notify(Notice("meter", line))
        return [(series.meter.name, value) for series, value in watts.items()]

    def power_offset(self) -> tuple[float, str]:
        """The watts that the total leaves out, and whether they were measured or estimated."""
        if self.choice.is_whole_node:
            return 0.0, "measured"
        # A platform meter that reads less than the processors does not cover the node.
        if self._compared_s >= MIN_COMPARISON_S and self._excess_j > 0:
            return self._excess_j / self._compared_s, "measured"
        return self._estimated_offset_w, "estimated"

    def close(self) -> None:
        for series in self._series:
            if series.meter.close:
                series.meter.close()
        self._series, self._total = [], []

    def _update(self, chosen: list[Series], now_s: float) -> None:
        # The reading that ends a gap holds what a counter has caught up on, so it belongs to the gap.
        was_in_gap = any(series.in_gap for series in self._total)
        for series in chosen:
            series.update(now_s)
        silent = [series.meter for series in self._series if series.is_silent]
        if silent != self._silent:
            self._leave_out(silent)
        # Which clocks to tune, and how long to wait for the meters, was settled by the first choice.
        is_other_total = self.choice.scopes != self._first_choice.scopes
        if was_in_gap or is_other_total or any(series.in_gap for series in self._total):
            self.gaps += 1

    def _leave_out(self, silent: list[Meter]) -> None:
        """A meter that has never moved must not cost the others' energy. It returns if it starts to."""
        self._silent = silent
        choice = self._first_choice.without({meter: OSError("it does not move") for meter in silent})
        if not choice.total:
            choice = self._first_choice
        if choice.total != self.choice.total:
            self._adopt(choice)
            self.gaps += 1

    def _compare(self, watts: dict[Series, float | None], elapsed_s: float) -> None:
        if self._platform and all(watts[series] for series in (*self._platform, *self._total)):
            whole_w, part_w = (sum(watts[one] or 0 for one in side) for side in (self._platform, self._total))
            self._excess_j += (whole_w - part_w) * elapsed_s
            self._compared_s += elapsed_s


def open_meters(roots: Roots, notify: Notify) -> Meters:
    own_gpus = None
    with suppress(HpctuneError):  # Whoever takes the knobs reports an unreadable grant.
        own_gpus = allocation.own_gpus(roots)
    if own_gpus:  # Any other meter would also count the node's other jobs.
        choice = choose_meters(roots, {"NVIDIA": (partial(nvml.find, only=own_gpus.uuids),)})
    else:
        choice = choose_meters(roots)
    meters = Meters(roots, choice, notify, own_gpus)
    effect = "energy is partial" if meters.choice.total else "energy is not measured"
    for part in missing.one_for_each_fix(meters.missing):
        notify(Notice("meter", f"{effect}: {part.cause}: {part.fix}."))
    if not meters.choice.total and not meters.missing:
        notify(Notice("no-meter", f"{effect}: this node has no power meter: see `hpctune doctor`."))
    return meters
