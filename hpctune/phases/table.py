"""From labelled stretches of samples to phases with times and energies."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from hpctune.phases.series import PowerTrace

UNKNOWN = "unknown"
IDLE = "idle"


class Span(NamedTuple):
    """Samples `start` up to, but without, `end`."""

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
    """Neighbours with one label become one span, with their confidence weighted by length.

    Its guess is the one that covers the most samples.
    """
    joined: list[Span] = []
    guessed: dict[str | None, int] = {}
    for span in spans:
        if span.end <= span.start:
            continue
        goes_on = bool(joined) and joined[-1].label == span.label
        guessed = guessed if goes_on else {}
        guessed[span.guess] = guessed.get(span.guess, 0) + span.end - span.start
        if goes_on:
            last = joined.pop()
            confidence = None
            if last.confidence is not None and span.confidence is not None:
                share = (span.end - span.start) / (span.end - last.start)
                confidence = last.confidence + share * (span.confidence - last.confidence)
            span = Span(last.start, span.end, span.label, confidence, max(guessed, key=guessed.__getitem__))
        joined.append(span)
    return joined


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
