"""`hpctune usage` as a table with bars, as CSV and as JSON."""

import csv
import sys
from typing import Any

import msgspec

from hpctune.analysis.usage import Group, Usage
from hpctune.model.text import as_cell, plain
from hpctune.views import drawing, units
from hpctune.views.console import make_console, print_json
from hpctune.views.job_json import energy_figures
from hpctune.views.listings import Listing
from hpctune.views.tariff import Tariff

MAX_ROWS = 31
BAR_WIDTH = 14
_COVERED = {"node": "whole nodes", "package": "CPU packages", "dram": "DRAM", "gpu": "GPUs"}


def _figures(group: Group, tariff: Tariff) -> dict[str, Any]:
    saved_j = group.saved_j.value if group.saved_j else None
    saved = {"saved_cost": tariff.cost(saved_j), "saved_co2_g": tariff.co2_g(saved_j)}
    return msgspec.structs.asdict(group) | energy_figures(group.energy_j, tariff) | saved


def usage_json(usage: Usage, tariff: Tariff) -> None:
    lists = {
        name: [_figures(group, tariff) for group in getattr(usage, name)] for name in ("groups", "untuned")
    }
    print_json(msgspec.structs.asdict(usage) | lists | {"total": _figures(usage.total, tariff)})


def usage_csv(usage: Usage, tariff: Tariff) -> None:
    def row(group: Group) -> dict[str, Any]:
        figures, saved = _figures(group, tariff), group.saved_j
        key = figures.pop("key")
        return (
            {usage.by: as_cell(key)}
            | figures
            | {
                "currency": as_cell(tariff.currency),
                "saved_j": saved and saved.value,
                "saved_low_j": saved and saved.low,
                "saved_high_j": saved and saved.high,
                "simulated": usage.simulated,
            }
        )

    writer = csv.DictWriter(sys.stdout, row(usage.total), lineterminator="\n")
    writer.writeheader()
    writer.writerows(map(row, usage.groups))


def usage_tables(usage: Usage, tariff: Tariff) -> None:
    console, shown = (
        make_console(),
        usage.groups[-MAX_ROWS:] if usage.by == "day" else usage.groups[:MAX_ROWS],
    )
    most_j = max((group.energy_j or 0 for group in shown), default=0)
    block = "█" if console.encoding.lower().startswith("utf") else "#"

    def bar(group: Group) -> str:
        return block * round(BAR_WIDTH * (group.energy_j or 0) / (most_j or 1))

    rows = [[*_cells(group), _saved(group), bar(group)] for group in shown]
    rows.append(["Total", *_cells(usage.total)[1:], _saved(usage.total)])
    header = [usage.by.capitalize(), "Jobs", "Tuned", "Energy", "Saved", ""]
    title = f"{'Your jobs' if usage.source == 'own ledger' else 'Energy'} by {usage.by}"
    caption = " ".join(filter(None, _sentences(usage, tariff, len(usage.groups) - len(shown))))
    drawing.draw_listing(console, Listing(units.marked(title, usage.simulated), header, rows, caption))
    rows = [
        [*_cells(group)[:2], _energy(group), units.share(group.energy_j, usage.total.energy_j)]
        for group in usage.untuned
    ]
    caption = "A job that never ran hpctune goes by its name." * (usage.source != "run folders")
    title = units.marked("Most energy used untuned", usage.simulated)
    drawing.draw_listing(console, Listing(title, ["Program", "Jobs", "Energy", "Of all"], rows, caption))


def _cells(group: Group) -> list[str]:
    return [plain(group.key) or "(none)", f"{group.jobs:,}", f"{group.tuned_jobs:,}", _energy(group)]


def _energy(group: Group) -> str:
    return "~" * bool(group.estimated_j) + units.watt_hours(group.energy_j)


def _saved(group: Group) -> str:
    if not (saved := group.saved_j):
        return "-"
    return f"{units.watt_hours(saved.value)} ± {units.watt_hours((saved.high - saved.low) / 2)}"


def _sentences(usage: Usage, tariff: Tariff, unshown: int) -> list[str]:
    total, is_ledger = usage.total, usage.source != "run folders"
    covers = [
        " and ".join(_COVERED.get(k, k) for k in c.split()[::-1]) if is_ledger else c
        for c in usage.energy_covers
    ]
    used, saved = (
        tariff.describe(total.energy_j),
        tariff.describe(total.saved_j.value if total.saved_j else None),
    )
    whose = "are the jobs' own claims, and " * is_ledger
    unmeasured = (
        f"The energy of {units.counted(total.unmeasured_jobs, 'job')} is wholly or partly not measured"
    )
    return [
        f"And {unshown:,} more: see --csv." * (unshown > 0),
        f"Energy covers {plain('; or '.join(covers))}." * bool(covers),
        f"It comes to {used}{f', and the saving to {saved}' * bool(saved)}." * bool(used),
        f"Savings {whose}include unmetered power; ± is the 95% interval." * bool(total.saved_j),
        f"~ holds estimated shares of shared nodes, {units.watt_hours(total.estimated_j)} in all."
        * bool(total.estimated_j),
        f"{unmeasured}{', as when `hpctune tick` does not run' * is_ledger}." * bool(total.unmeasured_jobs),
        f"Between jobs the nodes used {units.watt_hours(usage.idle_energy_j)} more."
        * bool(usage.idle_energy_j),
        f"Skipped as torn or unreadable: {units.counted(usage.skipped, 'line' if is_ledger else 'folder')}."
        * bool(usage.skipped),
        f"Left out: {units.counted(usage.simulated_left_out, 'simulated run')}; see --simulated."
        * bool(usage.simulated_left_out),
    ]
