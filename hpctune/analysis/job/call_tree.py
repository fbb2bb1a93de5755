"""The job's sampled stacks as a tree, weighted by time and by energy."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hpctune.analysis.job.regions import RegionUse
from hpctune.analysis.job.summary import JobSummary
from hpctune.model.settings import CallPath
from hpctune.sampling.progress.printed import WHOLE_PROGRAM

MIN_SHARE = 0.02  # of the sampled time, for a function that leads to no region


@dataclass(slots=True)
class Call:
    """A function under one chain of callers. Its figures include its callees'."""

    name: str
    time_s: float = 0.0
    energy_j: float = 0.0
    region: RegionUse | None = None
    leads_to_region: bool = False
    callees: dict[str, "Call"] = field(default_factory=dict)

    def descend(self, path: CallPath) -> Iterator["Call"]:
        """Yields this call and each one down the path, and creates those that are missing."""
        call = self
        yield call
        for name in path:
            if name not in call.callees:
                call.callees[name] = Call(name)
            call = call.callees[name]
            yield call


class Line(NamedTuple):
    """One line of the outline: a chain of calls that nearly all the time passes down."""

    branches: str
    names: list[str]
    call: Call  # the last of the chain


def stack_energies(job: JobSummary) -> dict[CallPath, float]:
    """Shares out each region's metered joules among its stacks by time, and the rest likewise."""
    total_s = sum(job.stacks.values())
    if job.energy_j is None or not total_s:
        return {}
    regions = {region.path: region for region in job.regions if region.path and region.energy_j is not None}
    depths = sorted({len(path) for path in regions}, reverse=True)
    owners = {path: next((path[:n] for n in depths if path[:n] in regions), ()) for path in job.stacks}
    sampled_s: dict[CallPath, float] = defaultdict(float)
    for path, owner in owners.items():
        sampled_s[owner] += job.stacks[path]
    joules = dict.fromkeys(sampled_s, 0.0)
    # A function also runs before it is known as a region, and that time has its part of the rest.
    unbooked_s = dict(sampled_s)
    for owner in sampled_s.keys() & regions.keys():
        joules[owner] = regions[owner].energy_j or 0.0
        booked_s = total_s * job.time_in(regions[owner]) / job.runtime_s
        unbooked_s[owner] = max(0.0, sampled_s[owner] - booked_s)
    rest_j, rest_s = max(0.0, job.energy_j - sum(joules.values())), sum(unbooked_s.values())
    for owner, seconds in unbooked_s.items():
        joules[owner] += rest_j * seconds / (rest_s or 1.0)
    return {path: joules[own] * job.stacks[path] / (sampled_s[own] or 1.0) for path, own in owners.items()}


def self_shares(job: JobSummary) -> list[tuple[str, float]]:
    """Each function's share of the samples in which it was the innermost, largest first."""
    seconds: dict[str, float] = defaultdict(float)
    for path, time_s in job.stacks.items():
        if path and time_s > 0:
            seconds[path[-1]] += time_s
    total_s = sum(seconds.values())
    return [(name, time_s / total_s) for name, time_s in sorted(seconds.items(), key=lambda item: -item[1])]


def build_tree(job: JobSummary) -> Call:
    """The inner calls of Python's libraries are folded away."""
    root = Call("all")
    energies_j = stack_energies(job)
    for path, time_s in job.stacks.items():
        energy_j = energies_j.get(path, 0.0)
        for call in root.descend(job.folded(path)):
            call.time_s += time_s
            call.energy_j += energy_j
    for region in job.regions:
        if region.path == WHOLE_PROGRAM:
            root.region = region
            continue
        for call in root.descend(job.folded(region.path)):
            call.leads_to_region = True
        call.region = call.region or region
    return root


def outline(root: Call) -> Iterator[Line]:
    """The calls that matter, from the top down."""

    def shown(call: Call) -> list[Call]:
        least_s = MIN_SHARE * root.time_s
        callees = [c for c in call.callees.values() if c.leads_to_region or c.time_s >= least_s]
        return sorted(callees, key=lambda callee: -callee.time_s)

    pending = [(call, "", "") for call in reversed(shown(root))]
    while pending:
        call, branches, indent = pending.pop()
        names, entered_s = [call.name], call.time_s
        while not call.region and len(callees := shown(call)) == 1:
            if callees[0].region or entered_s - callees[0].time_s > MIN_SHARE * root.time_s:
                break
            call = callees[0]
            names.append(call.name)
        yield Line(branches, names, call)
        for position, callee in enumerate(reversed(shown(call))):
            branch, below = ("├ ", "│ ") if position else ("└ ", "  ")
            pending.append((callee, indent + branch, indent + below))
