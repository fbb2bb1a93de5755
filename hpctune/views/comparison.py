"""`hpctune compare`, in the terminal and as JSON. Two single runs are also compared region by region."""

from typing import Any

from msgspec.structs import asdict

from hpctune.analysis.comparison.changes import Change, Comparison, compare
from hpctune.analysis.comparison.repeats import repeat_of_run
from hpctune.analysis.job import JobSummary
from hpctune.model.text import plain
from hpctune.store.run_folder.reader import Run
from hpctune.views import drawing, units, words
from hpctune.views.console import make_console
from hpctune.views.layout import Answer, Listing
from hpctune.views.report import as_json, headline
from hpctune.views.report.listings import MAX_ROWS, names_of_regions
from hpctune.views.tariff import Tariff

_AGREEMENT = {True: "That agrees with the meter.", False: "That does NOT agree with the meter.", None: ""}


def print_groups(found: Comparison, tariff: Tariff) -> None:
    sides = f"{units.counted(len(found.runs), 'run')} against {len(found.against):,}"
    if found.paired:
        sides += ", alternating"
    where = f"{units.counted(found.node_count, 'node')}, {plain(found.cpu_model)}".rstrip(", ")
    names = [f"against {n + 1}" for n in range(len(found.against))]
    names += [f"run {n + 1}" for n in range(len(found.runs))]
    _print(found, [Answer("Runs", units.marked(sides, found.simulated), where)], names, tariff)


class Pair:
    """Run B against run A."""

    def __init__(self, run_a: Run, run_b: Run) -> None:
        self._runs = run_a, run_b
        # One run's estimate of its work is too rough to divide by.
        first, second = (repeat_of_run(run, estimate_work=False) for run in self._runs)
        self._a, self._b = first.job, second.job
        self.comparison = compare([second], [first])
        self._times_match = self.comparison.time is not None
        is_metered_alike = first.own_j and second.own_j and self._a.coverage == self._b.coverage
        self._energies_match = self._times_match and bool(is_metered_alike)

    def as_json(self, tariff: Tariff) -> dict[str, Any]:
        a, b = self._a, self._b
        regions_a, regions_b = ({r.path: as_json.region(job, r) for r in job.regions} for job in (a, b))
        # Both runs get one offset, or a difference of two estimates would pass for a saving.
        with_offset_j = [job.energy_with_offset_j(a.offset_w or b.offset_w) for job in (a, b)]
        return asdict(self.comparison) | {
            "a": as_json.overview(self._runs[0], a, tariff),
            "b": as_json.overview(self._runs[1], b, tariff),
            "change": {
                "runtime_percent": _percent(a.runtime_s, b.runtime_s, self._times_match),
                "energy_percent": _percent(a.energy_j, b.energy_j, self._energies_match),
                "energy_with_offset_percent": _percent(
                    with_offset_j[0], with_offset_j[1], self._energies_match
                ),
            },
            "regions": [
                {"path": path, "a": regions_a.get(path), "b": regions_b.get(path)}
                for path in regions_a | regions_b
            ],
        }

    def print(self, tariff: Tariff) -> None:
        def introduction(side: str, run: Run, job: JobSummary) -> Answer:
            text = units.marked(f"{plain(run.folder)}: {headline.title(job)}", job.simulated)
            return Answer(side, text, headline.subtitle(job))

        _print(
            self.comparison, [*map(introduction, "AB", self._runs, (self._a, self._b))], ["A", "B"], tariff
        )
        drawing.draw_listing(make_console(), self._by_region())

    def _by_region(self) -> Listing:
        a, b = self._a, self._b
        regions_a, regions_b = ({region.path: region for region in job.regions} for job in (a, b))
        names, axes = names_of_regions(b) | names_of_regions(a), list(dict.fromkeys(a.axes + b.axes))
        rows = []
        for path in list(regions_a | regions_b)[:MAX_ROWS]:
            old, new = regions_a.get(path), regions_b.get(path)
            if not (old and new):
                rows.append([names[path], *[""] * len(axes), f"only in {'A' if old else 'B'}"])
                continue
            clocks = [
                " to ".join(units.gigahertz(each.chosen.get(axis)) for each in (old, new)) for axis in axes
            ]
            time = _percent(a.time_in(old), b.time_in(new), self._times_match)
            energy = _percent(old.energy_j, new.energy_j, self._energies_match)
            rows.append([names[path], *clocks, *("" if p is None else f"{p:+z.1f}%" for p in (time, energy))])
        header = ["Region", *(f"{plain(axis)} GHz" for axis in axes), "Time", "Energy"]
        caption = (
            "Each column shows the change from A to B. Energy is what the meters read, with nothing added."
        )
        if axes:
            caption += f' "own" means that a clock was left alone.{words.axes_explained(axes)}'
        return Listing(units.marked("By region", self.comparison.simulated), header, rows, caption)


def _print(found: Comparison, introduction: list[Answer], names: list[str], tariff: Tariff) -> None:
    """`names` are those of the baseline's runs, and then of the others."""
    answers = list(introduction)
    if found.time:
        answers.append(Answer("Time", _change(found, found.time)))
    if found.energy:
        shared = "" if found.meter_is_independent else " hpctune also tunes by these meters."
        answers.append(
            Answer("Energy", _change(found, found.energy), f"Covers {plain(found.meter)}.{shared}")
        )
    if claim := found.claimed_saving:
        text = f"hpctune reported {claim.percent:z.1f}% saved ({claim.low:z.1f} to {claim.high:z.1f}%)"
        answers.append(Answer("Claim", units.marked(text, found.simulated), _AGREEMENT[found.claim_agrees]))
    console = make_console()
    drawing.draw_answers(console, answers + [Answer("Note", caution) for caution in found.cautions])
    rows = [
        [
            name,
            units.duration(run.time_s),
            units.joules(run.energy_j) if found.meter else "",
            tariff.describe(run.energy_j),
            units.significant(run.work) if run.work else "",
        ]
        for name, run in zip(names, found.against + found.runs, strict=True)
    ]
    header = ["Run", "Time", "Energy", "Cost", "Work"]
    drawing.draw_listing(console, Listing(units.marked("Each run", found.simulated), header, rows))


def _change(found: Comparison, change: Change) -> str:
    text = f"{change.percent:+z.1f}%{' for each unit of work' if found.per_unit_of_work else ''}"
    if change.low is None:
        return units.marked(f"{text}; repeat the runs to get an interval", found.simulated)
    return units.marked(f"{text} (95% interval {change.low:+z.1f} to {change.high:+z.1f}%)", found.simulated)


def _percent(old: float | None, new: float | None, comparable: bool) -> float | None:
    return 100 * (new / old - 1) if comparable and old and new is not None else None
