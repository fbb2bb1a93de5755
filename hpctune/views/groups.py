"""`hpctune compare A... --against B...` in the terminal."""

from hpctune.analysis.comparison.changes import Change, GroupComparison
from hpctune.model.text import plain
from hpctune.views import drawing, units
from hpctune.views.console import make_console
from hpctune.views.layout import Answer, Listing

_AGREEMENT = {True: "That agrees with the meter.", False: "That does NOT agree with the meter.", None: ""}


def print_groups(found: GroupComparison) -> None:
    sides = f"{units.counted(len(found.runs), 'run')} against {len(found.against):,}"
    each = " for each unit of work" * found.per_unit_of_work
    where = f"{units.counted(found.node_count, 'node')}, {plain(found.cpu_model)}".rstrip(", ")
    meter = f"By {plain(found.meter)}." + " hpctune tunes by the same meters." * (
        not found.meter_is_independent
    )
    answers = [
        Answer("Runs", units.marked(sides + ", taking turns" * found.paired, found.simulated), where),
        Answer("Time", _change(found.time) + each),
        Answer("Energy", _change(found.energy) + each, meter)
        if found.energy
        else Answer("Energy", units.NOT_MEASURED),
    ]
    if claim := found.claimed_saving:
        text = f"hpctune reported {claim.percent:z.1f}% saved ({claim.low:z.1f} to {claim.high:z.1f}%)"
        answers.append(Answer("Claim", text, _AGREEMENT[found.claim_agrees]))
    console = make_console()
    drawing.draw_answers(console, answers + [Answer("Note", caution) for caution in found.cautions])
    rows = [
        [f"{name} {number}", units.duration(run.time_s), units.joules(run.energy_j), _work(run.work)]
        for name, side in (("run", found.runs), ("against", found.against))
        for number, run in enumerate(side, 1)
    ]
    title = units.marked("Each run", found.simulated)
    drawing.draw_listing(console, Listing(title, ["Run", "Time", "Energy", "Work"], rows))


def _change(change: Change) -> str:
    if change.low is None or change.high is None:
        return f"{change.percent:+z.1f}% (no interval from one run)"
    return f"{change.percent:+z.1f}% (95% interval {change.low:+z.1f} to {change.high:+z.1f}%)"


def _work(work: float | None) -> str:
    return "" if work is None else units.significant(work)
