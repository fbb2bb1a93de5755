"""Names for a run's segments, from the regions and functions that its stack samples found."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpctune.model.settings import CallPath
from hpctune.phases.segmentation.merging import MIN_SEGMENT
from hpctune.phases.series import Indices
from hpctune.phases.table import Span

CLEAR_SHARE = 0.7  # A segment whose main region has a smaller share is named after two regions.
RARE_SHARE = 0.05
METER_LAG_SAMPLES = 2


class SampledCode(NamedTuple):
    """What ran at each sample."""

    code: Indices  # into `names`
    names: Sequence[str]
    region_count: int  # The first names are those of regions, and the rest are functions and programs.
    clock_changes: Indices  # This counts the changes up to each sample.

    @property
    def region(self) -> Indices:
        """The region at each sample, or -1. Brief stretches outside regions, if rare, extend the last one."""
        region = np.where(self.code < self.region_count, self.code, -1)
        visits = run_edges(region)
        codes, lengths = region[visits[:-1]], np.diff(visits)
        brief = np.flatnonzero((codes[1:] < 0) & (lengths[1:] < MIN_SEGMENT)) + 1
        if lengths[brief].sum() <= RARE_SHARE * len(region):
            codes[brief] = codes[brief - 1]
        return np.repeat(codes, lengths)

    def is_clock_change(self, edges: Indices) -> NDArray[np.bool_]:
        """Whether a new setting explains a change in power: it came just then, and the code stayed."""
        before = np.maximum(edges - 1 - METER_LAG_SAMPLES, 0)
        after = np.minimum(edges + 1, len(self.code) - 1)
        is_same_code = self.code[before] == self.code[after]
        return np.asarray(is_same_code & (self.clock_changes[after] > self.clock_changes[before]))


def short_names(paths: Sequence[CallPath]) -> list[str]:
    """Each path's last function, with as many callers as it takes to tell it from the others."""
    names: dict[CallPath, str] = {}
    for depth in range(1, max(map(len, paths), default=0) + 1):
        endings = Counter(path[-depth:] for path in set(paths))
        for path in paths:
            if endings[path[-depth:]] == 1:
                names.setdefault(path, " > ".join(path[-depth:]))
    return [names[path] for path in paths]


def run_edges(values: NDArray[Any]) -> Indices:
    """The edges of the runs of equal values, both ends included."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])


def name_by_region(edges: Indices, sampled: SampledCode) -> list[Span]:
    """Confidence is the share of a span's samples in the code that it is named after.

    Two regions can draw the same power, so the trace is also cut wherever a visit outlasts a sample.
    """
    region = sampled.region
    code = np.where(region >= 0, region, sampled.code)
    visits = run_edges(code)
    lasting = np.diff(visits) >= 2
    cuts = np.unique(np.concatenate([[0, len(code)], visits[:-1][lasting], visits[1:][lasting]]))
    after = np.clip(np.searchsorted(cuts, edges), 1, len(cuts) - 1)
    apart = np.minimum(edges - cuts[after - 1], cuts[after] - edges) >= MIN_SEGMENT

    spans: list[Span] = []
    for start, end in pairwise(np.union1d(cuts, edges[apart & ~sampled.is_clock_change(edges)]).tolist()):
        main = Counter(code[start:end].tolist()).most_common(2)
        if main[0][1] >= CLEAR_SHARE * (end - start):
            main = main[:1]
        label = " + ".join(sorted(sampled.names[each] for each, _ in main))
        spans.append(Span(start, end, label, sum(count for _, count in main) / (end - start)))
    return spans


def join_across_clock_changes(spans: Sequence[Span], sampled: SampledCode) -> list[Span]:
    """Spans that only a new setting keeps apart all take the label that covers most of them."""
    starts_anew = ~sampled.is_clock_change(np.array([span.start for span in spans]))
    joined = []
    for first, last in pairwise([0, *np.flatnonzero(starts_anew[1:]) + 1, len(spans)]):
        lengths: Counter[str] = Counter()
        for span in spans[first:last]:
            lengths[span.label] += span.end - span.start
        main = next(span for span in spans[first:last] if lengths[span.label] == max(lengths.values()))
        joined.append(main._replace(start=spans[first].start, end=spans[last - 1].end))
    return joined
