"""From labelled stretches of samples to phases with times and energies."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from hpctune.phases.series import PowerTrace

UNKNOWN = "unknown"
IDLE = "idle"


class Span(NamedTuple):
    """The samples from `start` up to `end`, which is not included."""

    start: int
    end: int
    label: str
    confidence: float | None = None
    guess: str | None = None  # the nearest kernel, where the label is `unknown`


class Phase(Struct, frozen=True):
    """Times count from the trace's first sample. Gaps in the log add time, but no energy."""

    node: str
    start_s: float
    end_s: float
    label: str
    confidence: float | None
    mean_w: float
    energy_j: float
    guess: str | None = None

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


def join_repeats(spans: Iterable[Span]) -> list[Span]:
    """Joins neighbouring spans that have the same label, and drops empty ones."""
    filled = (span for span in spans if span.end > span.start)
    return [_joined(list(group)) for _, group in groupby(filled, key=lambda span: span.label)]


def _joined(spans: list[Span]) -> Span:
    """The confidence is the mean weighted by length, and the guess is the one that covers most samples."""
    first, confidence = spans[0], spans[0].confidence
    guesses = Counter({first.guess: first.end - first.start})
    for span in spans[1:]:
        guesses[span.guess] += span.end - span.start
        if confidence is None or span.confidence is None:
            confidence = None
        else:
            confidence += (span.end - span.start) / (span.end - first.start) * (span.confidence - confidence)
    return Span(first.start, spans[-1].end, first.label, confidence, guesses.most_common(1)[0][0])


def tabulate(node: str, series: PowerTrace, spans: Iterable[Span]) -> list[Phase]:
    """Phases for spans that cover the series."""
    spans = join_repeats(spans)
    if not spans:
        return []
    first = np.array([span.start for span in spans])
    energies_j = np.add.reduceat(series.watts * series.held_s, first)
    means_w = energies_j / np.add.reduceat(series.held_s, first)
    edges_s = [0.0, *series.time_s[first[1:]].round(9).tolist(), round(series.end_s, 9)]
    return [
        Phase(
            node,
            edges_s[i],
            edges_s[i + 1],
            span.label,
            span.confidence,
            float(means_w[i]),
            float(energies_j[i]),
            span.guess,
        )
        for i, span in enumerate(spans)
    ]
