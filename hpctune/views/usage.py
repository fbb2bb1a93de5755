"""`hpctune usage` as tables, as CSV and as JSON, and one job as the ledger knows it."""

import csv
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from hpctune.analysis.usage.sources import read_job_parts
from hpctune.analysis.usage.totals import DATE_FORMATS, Group, Usage, sum_usage
from hpctune.model.coverage import in_words
from hpctune.model.text import as_cell, plain
from hpctune.views import drawing, units
from hpctune.views.console import make_console, print_json
from hpctune.views.layout import Listing
from hpctune.views.report.as_json import energy_figures
from hpctune.views.tariff import Tariff

MAX_ROWS = 31
BAR_WIDTH = 14


def _figures(group: Group, tariff: Tariff) -> dict[str, Any]:
    saved_j = group.saved_j.value if group.saved_j else None
    saved = {"saved_cost": tariff.cost(saved_j), "saved_co2_g": tariff.co2_g(saved_j)}
    return msgspec.structs.asdict(group) | energy_figures(group.energy_j, tariff) | saved


def usage_json(usage: Usage, tariff: Tariff) -> None:
    """The groups come last, one on each line, so that they are never all in memory."""
    head = msgspec.structs.asdict(usage) | {
        "by": ",".join(usage.by),
        "total": _figures(usage.total, tariff),
        "untuned": [_figures(group, tariff) for group in usage.untuned],
    }
    del head["groups"], head["has_overlap"]
    output = sys.stdout.buffer
    output.write(msgspec.json.format(msgspec.json.encode(head)).removesuffix(b"\n}") + b',\n  "groups": [')
    for number, group in enumerate(usage.groups):
        output.write((b",\n    " if number else b"\n    ") + msgspec.json.encode(_figures(group, tariff)))
    output.write(b"\n  ]\n}\n")
    output.flush()


# Later columns go after these, so that a script that counts columns keeps working.
_FIRST_COLUMNS = (
    "jobs", "energy_j", "saved_j", "tuned_jobs", "unmeasured_jobs", "estimated_j", "energy_kwh", "cost",
    "currency", "co2_g", "saved_cost", "saved_co2_g", "saved_low_j", "saved_high_j", "simulated",
)  # fmt: skip


def usage_csv(usage: Usage, tariff: Tariff) -> None:
    def row(group: Group) -> dict[str, Any]:
        figures, saved = _figures(group, tariff), group.saved_j
        del figures["key"]
        keys = {name: as_cell(value) for name, value in figures.pop("keys").items()}
        changed = {
            "currency": as_cell(tariff.currency),
            "saved_j": saved and saved.value,
            "saved_low_j": saved and saved.low,
            "saved_high_j": saved and saved.high,
            "simulated": usage.simulated,
        }
        return keys | figures | changed

    columns = dict.fromkeys([*usage.by, *_FIRST_COLUMNS, *row(usage.total)])
    writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(map(row, usage.groups))


def usage_tables(usage: Usage, tariff: Tariff) -> None:
    subject = "Your jobs" if usage.source == "own ledger" else "Energy"
    _draw_groups(usage, tariff, f"{subject} by {' and '.join(usage.by)}", "see --csv")
    rows = [
        [_name(group), f"{group.jobs:,}", _energy(group), units.share(group.energy_j, usage.total.energy_j)]
        for group in usage.untuned
    ]
    caption = (
        ""
        if usage.source == "run folders"
        else "A job that ran without hpctune is listed under its name in Slurm."
    )
    title = units.marked("Untuned programs that used most energy", usage.simulated)
    drawing.draw_listing(
        make_console(), Listing(title, ["Program", "Jobs", "Energy", "Of all"], rows, caption)
    )


def report_from_ledger(job: str, tariff: Tariff, as_json: bool) -> bool:
    """For `hpctune report JOB`, where there is no run folder. Returns whether the ledger has that job."""
    if not (parts := read_job_parts(job)):
        return False
    usage = sum_usage(parts, ("node",))
    if as_json:
        _ledger_job_json(job, usage, tariff)
    else:
        source = f"No run folder of job {job} was found, so this is from the site's ledger."
        drawing.paragraph(make_console(), source, "")
        _draw_groups(usage, tariff, f"Job {job} by node", "see --json")
    return True


def _ledger_job_json(job: str, usage: Usage, tariff: Tariff) -> None:
    total = usage.total
    has_bound = total.mean_slowdown_percent is not None and not total.jobs_without_bound
    head = {
        "job_id": job,
        "source": usage.source,
        "simulated": False,
        "node_count": usage.group_count,
        "energy_covers": _coverage(usage) or None,
        "energy_partial": bool(total.partial_jobs or total.unmeasured_jobs),
        "saved_j": total.saved_j and total.saved_j.value,
        "bound_kept": not total.jobs_over_bound if has_bound or total.jobs_over_bound else None,
    }
    nodes = [_figures(group, tariff) for group in usage.groups]
    print_json(
        head | energy_figures(total.energy_j, tariff) | {"total": _figures(total, tariff), "nodes": nodes}
    )


def _draw_groups(usage: Usage, tariff: Tariff, title: str, where_the_rest_is: str) -> None:
    console, total = make_console(), usage.total
    is_by_date = not DATE_FORMATS.keys().isdisjoint(usage.by)
    shown = list(deque(usage.groups, MAX_ROWS) if is_by_date else islice(usage.groups, MAX_ROWS))
    most_j = max((group.energy_j or 0 for group in shown), default=0)
    block = "█" if console.encoding.lower().startswith("utf") else "#"

    def cells(group: Group) -> list[str]:
        return [_name(group), f"{group.jobs:,}", f"{group.tuned_jobs:,}", _energy(group), _saved(group)]

    rows = [
        [*cells(group), block * round(BAR_WIDTH * (group.energy_j or 0) / (most_j or 1))] for group in shown
    ]
    first = ", ".join(usage.by).capitalize()
    sentences = [*total_in_words(usage, tariff), *_marks_explained(usage)]
    if unshown := usage.group_count - len(shown):
        sentences.insert(0, f"And {unshown:,} more: {where_the_rest_is}.")
    header = [first, "Jobs", "Tuned", "Energy", "Saved", ""]
    title = units.marked(title, usage.simulated)
    drawing.draw_listing(console, Listing(title, header, [*rows, cells(total)], " ".join(sentences)))

    rows = [_slowdown_cells(group) for group in (*shown, total) if group.mean_slowdown_percent is not None]
    header = [first, "Mean", "Worst job", "Jobs over limit", "Node-hours lost"]
    caption = "Each job measured its own slowdown, and the mean weighs jobs by their node-hours."
    if total.jobs_without_bound:
        caption += " A job under a power cap has no slowdown limit, and older ledgers recorded none."
    drawing.draw_listing(console, Listing(units.marked("Slowdown", usage.simulated), header, rows, caption))


def _name(group: Group) -> str:
    return ", ".join(plain(value) or "(none)" for value in group.keys.values()) or "Total"


def _energy(group: Group) -> str:
    text = units.watt_hours(group.energy_j)
    if group.energy_j is None:
        return text
    if group.estimated_j:
        text = f"~{text}"
    return f">{text}" if group.partial_jobs or group.unmeasured_jobs else text


def _saved(group: Group) -> str:
    if not (saved := group.saved_j):
        return "-"
    return f"{units.watt_hours(saved.value)} ± {units.watt_hours((saved.high - saved.low) / 2)}"


def _slowdown_cells(group: Group) -> list[str]:
    unbounded = f" ({group.jobs_without_bound:,} had no limit)" if group.jobs_without_bound else ""
    return [
        _name(group),
        f"{group.mean_slowdown_percent:z.1f}%",
        f"{group.worst_slowdown_percent:z.1f}%",
        f"{group.jobs_over_bound:,}{unbounded}",
        f"{group.node_hours_lost:z,.2f}",
    ]


def _coverage(usage: Usage) -> str:
    covers = usage.energy_covers
    if usage.source != "run folders":
        covers = [in_words(each.split()) for each in covers]
    return plain("; or ".join(covers))


def total_in_words(usage: Usage, tariff: Tariff) -> Iterator[str]:
    total, is_ledger = usage.total, usage.source != "run folders"
    if coverage := _coverage(usage):
        yield f"Energy covers {coverage}."
    if usage.simulated:
        yield "The energy of runs on a virtual node is simulated."
    if used := tariff.describe(total.energy_j):
        yield f"It comes to {used}."
    if total.saved_j:
        amounts = filter(
            None, (each(abs(total.saved_j.value)) for each in (units.watt_hours, tariff.describe))
        )
        yield f"In all, tuning {'wasted' if total.saved_j.value < 0 else 'saved'} {', or '.join(amounts)}."
        whose = "are the jobs' own claims, and " if is_ledger else ""
        yield f"Savings {whose}include unmetered power; ± is the 95% interval."
    if usage.has_overlap:
        yield "Energy that several runs metered on one node counts once."


def _marks_explained(usage: Usage) -> Iterator[str]:
    total, is_ledger = usage.total, usage.source != "run folders"
    if total.estimated_j:
        yield f"~ includes estimated shares of shared nodes, {units.watt_hours(total.estimated_j)} in all."
    if total.energy_j is not None and (total.partial_jobs or total.unmeasured_jobs):
        yield "> means at least this much."
    if total.partial_jobs:
        yield f"For {units.counted(total.partial_jobs, 'job')}, a meter or a stretch of time is missing."
    if total.unmeasured_jobs:
        cause = ", as when `hpctune tick` does not run" if is_ledger else ""
        jobs = units.counted(total.unmeasured_jobs, "job")
        yield f"On some or all nodes of {jobs}, no energy was measured{cause}."
    if usage.idle_energy_j:
        yield f"Between jobs, the idle nodes used {units.watt_hours(usage.idle_energy_j)} more."
    if usage.skipped:
        skipped = units.counted(usage.skipped, "line" if is_ledger else "folder")
        yield f"Skipped as incomplete or unreadable: {skipped}."
    if usage.simulated_left_out:
        yield f"Left out: {units.counted(usage.simulated_left_out, 'simulated run')}; see --simulated."
