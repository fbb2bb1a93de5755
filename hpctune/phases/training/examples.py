"""Labelled traces, put on one sampling rate for training and evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.phases.naming.regions import run_edges
from hpctune.phases.series import Floats, PowerTrace
from hpctune.phases.table import Span

MAX_KERNELS = 500


class Recording(NamedTuple):
    """A trace as it was logged, with a label for each sample; an empty label means that it has none."""

    name: str
    series: PowerTrace
    labels: NDArray[Any]
    machine: str = ""


class Example(NamedTuple):
    """An evenly sampled trace. Its spans cover it, and those with an empty label teach nothing."""

    name: str
    watts: Floats
    spans: list[Span]
    machine: str = ""

    @property
    def kernels(self) -> list[Span]:
        return [span for span in self.spans if span.label]


@dataclass(frozen=True)
class ExampleSet:
    examples: list[Example]
    period_s: float
    simulated: bool = False

    @classmethod
    def of(
        cls, recordings: Sequence[Recording], simulated: bool = False, period_s: float = 0
    ) -> "ExampleSet":
        """At the given period, or at the recordings' usual one."""
        recordings = [recording for recording in recordings if (recording.labels != "").any()]
        if not recordings:
            raise HpctuneError(
                "no sample has both a power and a label: give labelled traces or metered runs."
            )
        period_s = period_s or float(np.median([recording.series.period_s for recording in recordings]))
        found = cls([_resampled(recording, period_s) for recording in recordings], period_s, simulated)
        if len(found.labels) > MAX_KERNELS:
            raise HpctuneError(
                f"there are over {MAX_KERNELS} labels: label kernels, not single runs or samples."
            )
        return found

    @property
    def labels(self) -> list[str]:
        return sorted({span.label for example in self.examples for span in example.kernels})

    def at_period(self, period_s: float) -> "ExampleSet":
        """What a meter with another period would have logged."""
        recordings = [
            Recording(
                example.name,
                PowerTrace.clean(np.arange(len(example.watts)) * self.period_s, example.watts),
                sample_labels(example.spans),
                example.machine,
            )
            for example in self.examples
        ]
        return ExampleSet.of(recordings, self.simulated, period_s)


def sample_labels(spans: Sequence[Span]) -> NDArray[Any]:
    return np.repeat(
        np.array([span.label for span in spans], object), [span.end - span.start for span in spans]
    )


def _resampled(recording: Recording, period_s: float) -> Example:
    watts, sample = recording.series.resample(period_s)
    labels = recording.labels[sample]
    edges = run_edges(labels).tolist()
    spans = [Span(start, end, str(labels[start])) for start, end in pairwise(edges)]
    return Example(recording.name, watts, spans, recording.machine)
