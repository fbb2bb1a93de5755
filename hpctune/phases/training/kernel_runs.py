"""The runs of kernels that a model learns from, and the ways to join them into traces."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpctune.phases.recognition.features import InnerFeatures
from hpctune.phases.recognition.forest import Features
from hpctune.phases.series import Floats, Indices
from hpctune.phases.training.distortions import at_another_length, deeper_or_flatter
from hpctune.phases.training.examples import Example

NO_KERNEL = -1
MAX_LOGGED_SAMPLES, MAX_DISTORTED_SAMPLES = 150_000, 40_000  # in one joined trace
# Each word makes one joined trace, and says how its runs are ordered. The first group is left as logged, and
# the second is distorted. Ordering by level gives neighbours of similar power, which are hardest to split.
ORDERS_OF_SINGLE_TRACES = ("logged", "level", "random"), ("random", "level")
ORDERS_OF_RECORDINGS = ("logged", "logged", "level"), ("logged", "logged", "logged")
DISTORTED_RUNS = 200  # A joined trace gets this many, so a smaller set is used several times.
MAX_PASSES = 12
# A copy's power is scaled by up to about as much as each kernel's runs differ, and seldom by much more.
MIN_GAIN_OCTAVES, RARE_GAIN_OCTAVES = 0.01, 0.3
# Runs of one kernel this close in power and in length are repeats of one configuration.
REPEAT_LEVEL_OCTAVES, REPEAT_LENGTH_OCTAVES = 0.04, 0.15


class JoinedTrace(NamedTuple):
    watts: Floats
    edges: Indices
    run: Indices
    distorted: bool = False

    @classmethod
    def of(cls, traces: Sequence[Floats], run: Indices, distorted: bool = False) -> "JoinedTrace":
        return cls(np.concatenate(traces), np.cumsum([0, *map(len, traces)]), run, distorted)


class KernelRuns:
    """Every span of every example. Those without a label serve only as neighbours of the others."""

    def __init__(self, examples: Sequence[Example], labels: Sequence[str], seed: int) -> None:
        spans = [(example, span) for example in examples for span in example.spans]
        codes = {label: code for code, label in enumerate(labels)}
        self.random = np.random.default_rng(seed)
        self.kernels = len(labels)
        self.watts = [example.watts[span.start : span.end] for example, span in spans]
        self.kernel = np.array([codes.get(span.label, NO_KERNEL) for _, span in spans])
        self.recording = np.unique([example.name for example, _ in spans], return_inverse=True)[1]
        self.are_recordings = len(spans) > 1.5 * len(examples)
        self.length = np.array([len(watts) for watts in self.watts])
        self.level = np.log2([np.abs(watts).mean() + 1e-9 for watts in self.watts])
        self.tiny_w = float(1e-4 * 2 ** np.median(self.level))
        self._level_spread = np.median([self.level[self.kernel == code].std() for code in codes.values()])

    def scaled(self, count: int) -> int:
        """Scales a number of rows or trees that suits 200 runs to the number of runs that there are."""
        return round(count * float(np.clip(np.sqrt(len(self.watts) / 200), 0.8, 1.7)))

    def stratified_sample(self, total: int) -> Indices:
        """At most `total` labelled runs, taken from each kernel in turn."""
        turn = np.zeros(len(self.kernel))
        for kernel in range(self.kernels):
            turn[self.kernel == kernel] = self.random.permutation(np.count_nonzero(self.kernel == kernel))
        order = np.argsort(turn, kind="stable")
        return np.sort(order[self.kernel[order] != NO_KERNEL][:total])

    def describe(self, chosen: Indices) -> Features:
        """The inner features of whole runs."""
        batch = np.cumsum(self.length[chosen]) // MAX_LOGGED_SAMPLES
        rows = []
        for part in np.split(chosen, np.flatnonzero(np.diff(batch)) + 1):
            joined = JoinedTrace.of([self.watts[i] for i in part], part)
            rows.append(
                InnerFeatures(joined.watts, self.tiny_w).describe(joined.edges[:-1], joined.edges[1:])
            )
        return np.concatenate(rows)

    def joined_traces(self) -> Iterator[JoinedTrace]:
        as_logged, as_distorted = ORDERS_OF_RECORDINGS if self.are_recordings else ORDERS_OF_SINGLE_TRACES
        for by in as_logged:
            order = self._limited(self._ordered(by), MAX_LOGGED_SAMPLES)
            yield JoinedTrace.of([self.watts[index] for index in order], order)
        passes = min(math.ceil(DISTORTED_RUNS / len(self.watts)), MAX_PASSES)
        samples = self.scaled(MAX_DISTORTED_SAMPLES) // passes
        for by in as_distorted:
            orders = [self._limited(self._ordered(by), samples) for _ in range(passes)]
            copies = [watts for order in orders for watts in self._copies(order)]
            yield JoinedTrace.of(copies, np.concatenate(orders), distorted=True)

    def gain_octaves(self, count: int) -> Floats:
        """Random factors for the power of copies, as logarithms to base 2."""
        usual = max(self._level_spread / 2, MIN_GAIN_OCTAVES)
        spread = self.random.choice([0, usual, max(usual, RARE_GAIN_OCTAVES)], count, p=[0.35, 0.5, 0.15])
        return self.random.normal(0, spread)

    def _ordered(self, by: str) -> Indices:
        count = len(self.watts)
        if by == "level":
            rank = np.argsort(np.argsort(self.level))
            return np.argsort(rank + self.random.normal(0, count / 20, count))
        return np.arange(count) if by == "logged" else self.random.permutation(count)

    def _limited(self, order: Indices, samples: int) -> Indices:
        """Stretches of neighbours from `order`, up to about that many samples."""
        if self.length[order].sum() <= samples:
            return order
        stretches = np.array_split(order, max(len(order) // 8, 1))
        order = np.concatenate([stretches[index] for index in self.random.permutation(len(stretches))])
        return order[: max(np.searchsorted(np.cumsum(self.length[order]), samples), 2)]

    def _copies(self, order: Indices) -> list[Floats]:
        """Copies at other lengths and levels. A recording's runs share one gain, as they share a clock."""
        gains = 2 ** self.gain_octaves(self.recording.max() + 1)[self.recording[order]]
        copies = [at_another_length(self.watts[index], self.random) for index in order]
        return [
            watts if gain == 1 else gain * deeper_or_flatter(watts, self.random)
            for watts, gain in zip(copies, gains, strict=True)
        ]
