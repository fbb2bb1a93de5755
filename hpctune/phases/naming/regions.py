"""Names for a run's segments, from the regions that its stack samples found."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hpctune.model.settings import CallPath
from hpctune.phases.segmentation.merging import MIN_SEGMENT
from hpctune.phases.series import Indices
from hpctune.phases.table import UNKNOWN, Span

CLEAR_SHARE = 0.7  # with less, a segment is named after its two main regions


def short_names(paths: Sequence[CallPath]) -> list[str]:
    """Each path's last function, with as many callers as it takes to tell it from the others."""
    names: dict[CallPath, str] = {}
    for depth in range(1, max(map(len, paths), default=0) + 1):
        endings = Counter(path[-depth:] for path in set(paths))
        for path in paths:
            if endings[path[-depth:]] == 1:
                names.setdefault(path, " > ".join(path[-depth:]))
    return [names[path] for path in paths]


def run_edges(codes: Indices) -> Indices:
    """The edges of the runs of equal values, both ends included."""
    return np.concatenate([[0], np.flatnonzero(np.diff(codes)) + 1, [len(codes)]])


def fill_moments(region: Indices) -> Indices:
    """A moment in no region, between two visits, goes to the visit before it."""
    visits = run_edges(region)
    codes, lengths = region[visits[:-1]], np.diff(visits)
    moments = np.flatnonzero((codes[1:] < 0) & (lengths[1:] < MIN_SEGMENT)) + 1
    codes[moments] = codes[moments - 1]
    return np.repeat(codes, lengths)


def name_by_region(edges: Indices, region: Indices, names: Sequence[str]) -> list[Span]:
    """`region` indexes `names` for each sample, or is -1. Confidence is the named regions' share.

    Two regions can draw the same power, so the trace is also cut wherever a visit outlasts a sample.
    """
    region = fill_moments(region)
    visits = run_edges(region)
    lasting = np.diff(visits) >= 2
    cuts = np.unique(np.concatenate([[0, len(region)], visits[:-1][lasting], visits[1:][lasting]]))
    after = np.clip(np.searchsorted(cuts, edges), 1, len(cuts) - 1)
    apart = np.minimum(edges - cuts[after - 1], cuts[after] - edges) >= MIN_SEGMENT

    spans: list[Span] = []
    for start, end in pairwise(np.union1d(cuts, edges[apart]).tolist()):
        counts = Counter(region[start:end].tolist())
        (first, most), *others = counts.most_common(2)
        chosen = [first]
        if most < CLEAR_SHARE * (end - start):
            chosen.append(others[0][0])
        known = [code for code in chosen if code >= 0]
        share = sum(counts[code] for code in known) / (end - start)
        label = " + ".join(sorted(names[code] for code in known))
        spans.append(Span(start, end, label, share) if known else Span(start, end, UNKNOWN))
    return spans
