"""What a run folder knows of one node: its power, and which code ran under which clocks."""

from collections import defaultdict
from collections.abc import Sequence
from os.path import basename

import numpy as np

from hpctune.analysis.job import JobSummary
from hpctune.analysis.job.region_names import region_names
from hpctune.model.coverage import kind_of
from hpctune.model.settings import CallPath
from hpctune.phases.job import LabelTotal
from hpctune.phases.naming.regions import SampledCode, short_names
from hpctune.phases.series import Floats, Indices, PowerTrace
from hpctune.sampling.progress.printed import WHOLE_PROGRAM
from hpctune.store.records import NodeRecord
from hpctune.store.run_folder.clocks import clock_changes_before
from hpctune.store.run_folder.reader import NodeFiles
from hpctune.store.run_folder.series import read_overview, regions_at

OFF_CPU = "(asleep or blocked)"


def sampled_code(
    files: NodeFiles, records: Sequence[NodeRecord], origin_unix_s: float, time_s: Floats
) -> SampledCode | None:
    """Finds the region at each time, or else the function or program. None if nothing was sampled."""
    region, regions = regions_at(files, origin_unix_s, time_s)
    call, calls = _calls_at(records, origin_unix_s, time_s)
    if region.max() < 0 and call.max() < 0:
        return None
    reported = list(dict.fromkeys(met.path for record in records for met in record.regions))
    if calls and WHOLE_PROGRAM in reported:  # The functions that ran say more than that region does.
        reported.remove(WHOLE_PROGRAM)
    # The report leaves out what passed for a region only while the program started.
    is_reported = np.array([*(path in reported or not calls for path in regions), False])
    region = np.where(is_reported[region], region, -1)
    paths = reported + [
        regions[code] for code in np.unique(region[region >= 0]) if regions[code] not in reported
    ]
    names = region_names(JobSummary(records), paths) if records else short_names(paths)

    # A region's name is kept for the time that the report counts for it. Other time goes to its caller.
    taken = {path[-1] for path in paths}
    programs = (record.program or basename(" ".join(record.command[:1])) for record in records)
    program = next(filter(None, programs), "the program")
    outside = [_up_to_any(path, taken) or (program,) if path else (OFF_CPU,) for path in calls] + [(program,)]
    outside_names = [f"{name} (outside regions)" if name in names else name for name in short_names(outside)]
    all_names = list(dict.fromkeys(names + outside_names))
    number = {name: index for index, name in enumerate(all_names)}
    of_region = np.array([*(paths.index(path) if path in paths else -1 for path in regions), -1])[region]
    code = np.where(of_region >= 0, of_region, np.array([number[name] for name in outside_names])[call])
    return SampledCode(code, all_names, len(paths), clock_changes_before(files, origin_unix_s, time_s))


def label_totals(records: Sequence[NodeRecord], series: PowerTrace, sampled: SampledCode) -> list[LabelTotal]:
    """Each region with the report's own figures, and the rest shared out by what ran outside them.

    A phase is named after what most ranks mostly ran, so its energy is not all that region's.
    """
    job = JobSummary(records)
    regions = job.regions
    if not regions or len(regions) != sampled.region_count or any(each.energy_j is None for each in regions):
        return []
    names = region_names(job, [region.path for region in regions])
    totals = [
        LabelTotal(name, 0, job.time_in(region), region.energy_j or 0.0)
        for name, region in zip(names, regions, strict=True)
    ]
    energy_j = series.watts * series.held_s
    rest_s = series.held_s.sum() - sum(total.time_s for total in totals)
    rest_j = energy_j.sum() - sum(total.energy_j for total in totals)
    if rest_s < series.period_s / 2 or rest_j <= 0:
        return totals
    times_s, energies_j = (
        np.bincount(sampled.code, weights, len(sampled.names))[sampled.region_count :]
        for weights in (series.held_s, energy_j)
    )
    if not energies_j.any():  # Most ranks were always inside a region.
        return [*totals, LabelTotal("(outside regions)", 0, float(rest_s), float(rest_j))]
    return totals + [
        LabelTotal(name, 0, float(rest_s * time_s / times_s.sum()), float(rest_j * joules / energies_j.sum()))
        for name, time_s, joules in zip(
            sampled.names[sampled.region_count :], times_s, energies_j, strict=True
        )
        if time_s
    ]


def power_of_parts(files: NodeFiles, origin_unix_s: float, time_s: Floats) -> list[Floats]:
    """The watts of all packages, all DRAM and all GPUs at these times, where two or more are metered."""
    kinds: dict[str, Floats] = defaultdict(lambda: np.zeros(len(time_s)))
    for name, power in read_overview(files, origin_unix_s, float(time_s[-1])).domains.items():
        kind, read = kind_of(name), ~np.isnan(power.watts)
        if kind in ("package", "dram", "gpu") and read.any():
            kinds[kind] += np.interp(time_s, (power.time_s - power.interval_s / 2)[read], power.watts[read])
    return list(kinds.values()) if len(kinds) > 1 else []


def _calls_at(
    records: Sequence[NodeRecord], origin_unix_s: float, time_s: Floats
) -> tuple[Indices, list[CallPath]]:
    """Indices into the paths, or -1 where no agent's first rank was sampled."""
    call = np.full(len(time_s), -1)
    numbers: dict[CallPath, int] = defaultdict(lambda: len(numbers))
    for record in records:
        activity, own_s = record.activity, time_s - (record.started_unix_s - origin_unix_s)
        if activity.path:
            codes = np.array([numbers[path] for path in activity.paths])[activity.path]
            # Sampling begins a moment after the program.
            latest = np.maximum(np.searchsorted(activity.time_s, own_s, side="right") - 1, 0)
            call = np.where((own_s >= 0) & ((own_s <= record.runtime_s) | (call < 0)), codes[latest], call)
    return call, list(numbers)


def _up_to_any(path: CallPath, names: set[str]) -> CallPath:
    return path[: next((depth for depth, name in enumerate(path) if name in names), len(path))]
