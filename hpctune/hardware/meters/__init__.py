"""A node's power and energy. A back end is a module with a `find`, named in `choice.BACK_ENDS`."""

import os
from contextlib import suppress

from hpctune.config.site import read_site
from hpctune.hardware import allocation, topology
from hpctune.hardware.meters.background import MIN_PERIOD_S
from hpctune.hardware.meters.choice import Choice, choose_meters
from hpctune.hardware.meters.meter import Scope
from hpctune.hardware.meters.series import Series
from hpctune.hardware.meters.unmetered import unmetered_gpus
from hpctune.hardware.roots import Roots
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice, Notify
from hpctune.model.settings import AxisScope
from hpctune.store.records import Domain

# Guesses for what the total leaves out. They lean high: too low a guess would reward slowing the job.
BOARD_W = 30.0  # chipset, network, disks
PER_PACKAGE_W = 40.0  # its share of the fans and of conversion losses
UNMETERED_PACKAGE_W = 200.0
UNMETERED_DRAM_W = 20.0  # for each package
PLATFORM_LAG_S = 2.0  # firmware averages over seconds, whatever the rate of its readings
MIN_COMPARISON_S = 5.0  # between a platform meter and the others
# The meters that show what a knob does.
_WHOLE = {Scope.NODE, Scope.PLATFORM, Scope.MODULE}
SEEN_BY: dict[AxisScope, set[Scope]] = {
    "cpu": {*_WHOLE, Scope.PACKAGE},
    "package": {*_WHOLE, Scope.PACKAGE},
    "device": {*_WHOLE, Scope.GPU},
}


class Meters:
    """All the readable meters of a node. Energy counts from the first call that is given a time."""

    def __init__(self, choice: Choice, estimated_offset_w: float, notify: Notify) -> None:
        self.domains = [Domain(meter.name, meter.source, meter in choice.total) for meter in choice.meters]
        self.gaps = 0
        self.choice, self._estimated_offset_w, self._notify = choice, estimated_offset_w, notify
        self._series = [Series(meter) for meter in choice.meters]
        self._total = [series for series in self._series if series.meter in choice.total]
        platform = [series for series in self._series if series.meter.scope is Scope.PLATFORM]
        self._platform = [series for series in platform if series.meter.source == platform[0].meter.source]
        self._excess_j = self._compared_s = 0.0
        self._sampled_s: float | None = None
        self._reported: set[Series] = set()

    @property
    def partial(self) -> bool:
        """Whether the total lacks a meter, or a stretch of one."""
        return self.choice.partial or any(series.fault for series in self._total)

    @property
    def lag_s(self) -> float:
        """How long the total takes to show a change of power."""
        lags_s = (
            PLATFORM_LAG_S if meter.scope is Scope.PLATFORM else meter.period_s + MIN_PERIOD_S * meter.blocks
            for meter in self.choice.total
        )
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
        for series in self._series:
            if series.fault and series not in self._reported:
                self._reported.add(series)
                line = (
                    f"the meter {series.meter.name} ({series.meter.source}) was {series.fault}, so its "
                    "power has gaps: run `hpctune doctor --probe` on that node."
                )
                self._notify(Notice("meter", line))
        return [(series.meter.name, value) for series, value in watts.items()]

    def power_offset(self) -> tuple[float, str]:
        """The watts that the total leaves out, and whether they were measured or estimated."""
        if self._total and self._total[0].meter.scope in (Scope.NODE, Scope.PLATFORM):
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
        for series in chosen:
            series.update(now_s)
        self.gaps += any(series.in_gap for series in self._total)

    def _compare(self, watts: dict[Series, float | None], elapsed_s: float) -> None:
        if self._platform and all(watts[series] for series in (*self._platform, *self._total)):
            whole_w, part_w = (sum(watts[one] or 0 for one in side) for side in (self._platform, self._total))
            self._excess_j += (whole_w - part_w) * elapsed_s
            self._compared_s += elapsed_s


def open_meters(roots: Roots, notify: Notify) -> Meters:
    choice = choose_meters(roots)
    gpus = unmetered_gpus(roots, choice)
    choice = choice._replace(partial=choice.partial or gpus.busy > 0)
    for meter, why in choice.unreadable.items():
        if not choice.total or (choice.partial and meter.scope is not Scope.PLATFORM):
            effect = "energy is partial" if choice.total else "energy is not measured"
            fix = energy_advice(roots)
            notify(Notice("meter", f"{effect}: cannot read {meter.path or meter.name} ({why}): {fix}."))
            break
    else:
        if not choice.total:
            notify(
                Notice(
                    "no-meter", "energy is not measured: this node has no power meter: see `hpctune doctor`."
                )
            )
    if gpus.busy or gpus.idle:
        notify(Notice("meter", f"{gpus.line}."))
    return Meters(choice, _estimate_offset_w(roots, choice) + gpus.watts, notify)


def energy_advice(roots: Roots) -> str:
    """Why the counters are closed to this process. Opening them to all would open a side channel."""
    with suppress(HpctuneError):
        if read_site().lend_energy:
            if not allocation.hooks_dir(roots).exists():
                return "lend_energy is set, but the prolog has not run here: see `hpctune doctor`"
            job_id = os.environ.get("SLURM_JOB_ID")
            return allocation.prolog_verdict(roots, job_id) if job_id else "only a Slurm job is lent it"
    return "an administrator can install the Slurm hooks, and set lend_energy in the [site] table"


def _estimate_offset_w(roots: Roots, choice: Choice) -> float:
    scopes = {meter.scope for meter in choice.total}
    metered = {
        meter.name.split("-")[1] for meter in choice.total if meter.scope in (Scope.PACKAGE, Scope.MODULE)
    }
    packages = max(
        len({topology.die_of(roots, cpu)[0] for cpu in topology.online_cpus(roots)}), len(metered), 1
    )
    dram_w = 0 if scopes & {Scope.DRAM, Scope.MODULE} else UNMETERED_DRAM_W
    return (
        BOARD_W
        + packages * (PER_PACKAGE_W + dram_w)
        + (packages - len(metered)) * UNMETERED_PACKAGE_W * bool(choice.total)
    )
