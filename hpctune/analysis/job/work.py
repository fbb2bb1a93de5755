"""How much work a job did, in the unit by which its progress was counted."""

from collections import defaultdict
from statistics import fmean
from typing import Literal, NamedTuple

from hpctune.model.events import PROGRESS_MARK, VISIT
from hpctune.store.records import NodeRecord

NOT_STEPS = ("instruction outside waits",)  # It serves the tuner, but is no step of the user's program.


class Work(NamedTuple):
    """The ranks of a job step together, so `total` is one rank's and not their sum."""

    unit: str
    total: float
    per_s: float
    joules_per_unit: float | None  # as metered, so too low where the energy is partial
    is_estimated: bool
    stretch: Literal["job", "loop", "regions"]  # what the pace and the joules cover


class WorkCounter:
    """Adds up the work in a job's records, by unit and then by node."""

    def __init__(self) -> None:
        self._totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._estimates: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._counted_s: dict[str, float] = defaultdict(float)  # by unit
        self._counted_j: dict[str, float] = defaultdict(float)  # by unit
        self._loop_units: set[str] = set()

    def add(self, record: NodeRecord, share: float) -> None:
        """`share` is the part of the record's time that no other record of its node covers."""
        self._loop_units.update(record.loop_units)
        for unit, total in record.work_totals.items():
            if total > 0:
                self._totals[unit][record.node] += share * total
        for region in record.regions:
            if (
                region.work_unit
                and region.work_unit not in NOT_STEPS
                and region.estimated_work > 0
                and region.path
            ):
                unit = f"call of {region.path[-1]}" if region.work_unit == VISIT else region.work_unit
                self._estimates[unit][record.node] += share * region.estimated_work
                self._counted_s[unit] += share * region.time_s
                self._counted_j[unit] += share * (region.energy_j or 0.0)

    def result(self, job: tuple[float, float | None], regions: tuple[float, float | None]) -> Work | None:
        """`job` and `regions` are the seconds and joules of the whole job, and of all its regions.

        An estimate misses the steps outside the regions, so it is set against the regions alone.
        """
        units = self._totals or self._estimates
        if not units:
            return None
        unit = max(units, key=self._counted_s.__getitem__)
        if self._totals:  # A node that stopped reporting early has counted too few.
            count, (seconds, joules) = max(self._totals[unit].values()), job
        else:
            count, (seconds, joules) = round(fmean(self._estimates[unit].values())), regions
        if count <= 0 or seconds <= 0:
            return None
        if unit in self._loop_units:
            return self._of_loop(unit, count, seconds, is_metered=bool(joules))
        # A mark is read now and then, so the last ones before the program's end may be missed.
        is_estimated = not self._totals or unit == PROGRESS_MARK
        each_j = joules / count if joules else None
        return Work(unit, count, count / seconds, each_j, is_estimated, "job" if self._totals else "regions")

    def _of_loop(self, unit: str, count: float, job_s: float, *, is_metered: bool) -> Work:
        """Its first and last steps go unseen, so its pace and joules are of the time it was followed for."""
        by_node = self._estimates[unit]
        if not self._counted_s[unit]:
            return Work(unit, count, count / job_s, None, True, "job")
        steps, joules = fmean(by_node.values()), self._counted_j[unit]
        per_s = sum(by_node.values()) / self._counted_s[unit]
        return Work(unit, count, per_s, joules / steps if joules and is_metered else None, True, "loop")
