"""Two runs side by side. A change is given only between figures that mean the same."""

from collections.abc import Callable
from typing import Any

from hpctune.analysis.comparison.cautions import (
    STOPPED_EARLY,
    UNSEEN_STATUS,
    may_have_stopped_early,
)
from hpctune.analysis.job import JobSummary, RegionUse
from hpctune.model.settings import CallPath
from hpctune.model.text import plain
from hpctune.store.run_folder.reader import Run
from hpctune.views import units, words
from hpctune.views.layout import Answer, Listing
from hpctune.views.report import as_json, headline
from hpctune.views.report.listings import MAX_ROWS, names_of_regions
from hpctune.views.tariff import Tariff


class Comparison:
    def __init__(self, run_a: Run, run_b: Run) -> None:
        self._runs = run_a, run_b
        self._jobs = a, b = JobSummary(run_a.records()), JobSummary(run_b.records())
        self.simulated = a.simulated or b.simulated
        self._times_match = a.simulated == b.simulated and a.ending == b.ending == "completed"
        self._stopped_early = may_have_stopped_early(a, [b]) or may_have_stopped_early(b, [a])
        self._times_match &= not (a.suspended_s or b.suspended_s or self._stopped_early)
        self._lacks_energy = a.lacks_energy or b.lacks_energy
        self._energies_match = self._times_match and a.coverage == b.coverage and not self._lacks_energy
        self._regions = [{region.path: region for region in job.regions} for job in self._jobs]
        self._axes = (
            list(dict.fromkeys(a.axes + b.axes)) if self._regions[0].keys() & self._regions[1] else []
        )
        self._paths = list(self._regions[0] | self._regions[1])
        # One offset for both, or a difference of estimates would pass for a saving.
        self._offset_w = a.offset_w or b.offset_w

    def _with_offset_j(self, job: JobSummary) -> float | None:
        node_seconds = sum(node.runtime_s for node in job.nodes.values())
        return None if job.energy_j is None else job.energy_j + self._offset_w * node_seconds

    @property
    def changes(self) -> dict[str, float | None]:
        """From A to B, in percent."""
        a, b = self._jobs
        return {
            "runtime_percent": _change(a.runtime_s, b.runtime_s, self._times_match),
            "energy_percent": _change(a.energy_j, b.energy_j, self._energies_match),
            "energy_with_offset_percent": _change(
                self._with_offset_j(a), self._with_offset_j(b), self._energies_match
            ),
        }

    @property
    def cautions(self) -> list[str]:
        a, b = self._jobs
        metered = a.energy_j is not None and b.energy_j is not None
        checks = {
            "One run is simulated and the other is not, so no change is given.": a.simulated != b.simulated,
            "A run is unfinished, so no change is given.": not (a.finished and b.finished),
            "A run was suspended, so no change is given.": bool(a.suspended_s or b.suspended_s),
            "The meters cover different things, so energy is not compared.": metered
            and a.coverage != b.coverage,
            "A run was not metered throughout, so energy is not compared.": self._lacks_energy,
            "A run failed, so no change is given.": "failed" in (a.ending, b.ending),
            "A run was stopped by a signal, so no change is given.": "interrupted" in (a.ending, b.ending),
            "A run's exit status is unknown, so no change is given.": any(
                job.finished and job.ending == "unknown" for job in (a, b)
            ),
            STOPPED_EARLY: self._stopped_early,
            UNSEEN_STATUS: self._times_match and bool(a.ranks_without_status or b.ranks_without_status),
            "The commands differ.": a.first.command != b.first.command,
            "The processors differ.": a.first.cpu_model != b.first.cpu_model,
            "The numbers of nodes or ranks differ.": (a.node_count, a.rank_count)
            != (b.node_count, b.rank_count),
        }
        return [caution for caution, applies in checks.items() if applies]

    def as_json(self, tariff: Tariff) -> dict[str, Any]:
        def figures(job: JobSummary, region: RegionUse | None) -> dict[str, Any] | None:
            if region is None:
                return None
            return {
                "time_s": job.time_in(region),
                "energy_j": region.energy_j,
                **region.chosen.fields(as_json.REPORTED_AXES),
            }

        sides = list(zip("ab", self._runs, self._jobs, self._regions, strict=True))
        return {
            "simulated": self.simulated,
            **{side: as_json.overview(run, job, tariff) for side, run, job, _ in sides},
            "change": self.changes,
            "regions": [
                {"path": path} | {side: figures(job, regions.get(path)) for side, _, job, regions in sides}
                for path in self._paths
            ],
            "cautions": self.cautions,
        }

    def answers(self) -> list[Answer]:
        found = [
            Answer(
                side,
                units.marked(f"{plain(run.folder)}: {headline.title(job)}", job.simulated),
                headline.subtitle(job),
            )
            for side, run, job in zip("AB", self._runs, self._jobs, strict=True)
        ]
        return found + [Answer("Note", caution) for caution in self.cautions]

    def totals(self, tariff: Tariff) -> Listing:
        def row(name: str, show: Callable[[JobSummary], str], change: str = "") -> list[str]:
            return [name, *map(show, self._jobs), _signed(self.changes.get(change))]

        rows = [
            row("Time", lambda job: units.duration(job.runtime_s), "runtime_percent"),
            row("Energy", lambda job: units.joules(job.energy_j), "energy_percent"),
            row("  in watt-hours", lambda job: units.watt_hours(job.energy_j)),
            row("  costing", lambda job: tariff.describe(job.energy_j)),
        ]
        if self._offset_w:
            name = f"  with {self._offset_w:.0f} W a node unmetered"
            rows.append(
                row(name, lambda job: units.joules(self._with_offset_j(job)), "energy_with_offset_percent")
            )
        covers = dict.fromkeys(plain(job.coverage) for job in self._jobs if job.energy_j is not None)
        caption = f"Energy covers {' in A; '.join(covers)}{' in B' * (len(covers) > 1)}. " if covers else ""
        caption += "Two single runs give no interval: repeat them to see how far runs differ by chance."
        title = units.marked("From A to B", self.simulated)
        return Listing(title, [" ", "A", "B", "Change"], [row for row in rows if row[1] or row[2]], caption)

    def regions(self) -> Listing:
        names = names_of_regions(self._jobs[1]) | names_of_regions(self._jobs[0])
        rows = [[names[path], *self._region_cells(path)] for path in self._paths[:MAX_ROWS]]
        header = ["Region", *(f"{plain(axis)} GHz" for axis in self._axes), "Time", "Energy"]
        caption = "Each column goes from A to B." + " own is the node's own clock." * bool(self._axes)
        caption += words.axes_explained(self._axes)
        return Listing(units.marked("By region", self.simulated), header, rows, caption)

    def _region_cells(self, path: CallPath) -> list[str]:
        a, b = (regions.get(path) for regions in self._regions)
        if not (a and b):
            return [*[""] * len(self._axes), f"only in {'A' if a else 'B'}"]
        return [
            *(
                " > ".join(units.gigahertz(region.chosen.get(axis)) for region in (a, b))
                for axis in self._axes
            ),
            _signed(_change(self._jobs[0].time_in(a), self._jobs[1].time_in(b), self._times_match)),
            _signed(_change(a.energy_j, b.energy_j, self._energies_match)),
        ]


def _change(old: float | None, new: float | None, comparable: bool) -> float | None:
    return 100 * (new / old - 1) if comparable and old and new is not None else None


def _signed(percent: float | None) -> str:
    return "" if percent is None else f"{percent:+z.1f}%"
