"""Tiles a trace with the intervals that look most like whole kernels. Both model formats build on this."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpctune.phases.recognition.candidates import Candidates, longest_path
from hpctune.phases.recognition.features import FEATURES, TEXTURE, TraceSums
from hpctune.phases.recognition.forest import Features, Forest
from hpctune.phases.recognition.nearest_runs import NearestRuns
from hpctune.phases.recognition.transitions import TransitionFinder
from hpctune.phases.segmentation.merging import prefix
from hpctune.phases.series import Floats, Indices

BLOCK_SAMPLES = 30_000  # longer traces go block by block, which bounds the memory
CANDIDATES_AT_ONCE = 4096
SCREENING_TREES = 10  # a candidate that nine of these reject is scored no further
REFINEMENTS = 2
COST_OF_A_PHASE = 1.0  # in samples; it keeps slivers out


class IntervalScores(NamedTuple):
    """Intervals, each with a kernel and a row of evidence for it."""

    start: Indices
    end: Indices
    kernel: Indices
    evidence: Floats

    @classmethod
    def stack(cls, parts: Sequence["IntervalScores"]) -> "IntervalScores":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def where(self, chosen: np.ndarray) -> "IntervalScores":
        return IntervalScores(*(column[chosen] for column in self))

    def best_tiling(self, score: Floats) -> "IntervalScores":
        weight = (self.end - self.start) * score - COST_OF_A_PHASE
        return self.where(longest_path(self.start, self.end, weight))


class Opinions(NamedTuple):
    """What the parts of a model make of some intervals. The last three are (intervals, kernels)."""

    start: Indices
    end: Indices
    rows: Features
    passed: NDArray[np.bool_]  # the screening
    votes: Floats  # that it is the whole of that kernel
    repeats: Floats  # the chance that it repeats a training run
    texture: Floats


@dataclass(frozen=True)
class Tiler(ABC):
    transitions: TransitionFinder
    wholes: Forest  # which kernel an interval is the whole of; the last class is "not one kernel"
    textures: Forest  # which kernel a short window lies in
    nearest_runs: NearestRuns
    kernels: int
    tiny_w: float
    window: int
    shortest: int
    longest: int

    @abstractmethod
    def _score(self, opinions: Opinions) -> IntervalScores:
        """The intervals with the kernels that they may be."""

    @abstractmethod
    def _choose(self, scores: IntervalScores) -> IntervalScores:
        """The best tiling."""

    @abstractmethod
    def _examine(self, tiles: IntervalScores, opinions: Opinions) -> IntervalScores:
        """The tiles with all the evidence for judging them."""

    def is_sound(self, kernels: int) -> bool:
        sizes = self.kernels == kernels and min(self.window, self.shortest, self.longest, self.tiny_w) > 0
        return (
            sizes and self.wholes.is_sound(FEATURES, kernels + 1) and self.textures.is_sound(TEXTURE, kernels)
        )

    def tile(self, watts: Floats) -> IntervalScores:
        block = max(BLOCK_SAMPLES, 3 * self.longest)
        parts, done = [], 0
        while done < len(watts):
            tiles = self._tile_block(watts[done : done + block])
            if done + block < len(watts):  # the block's end may have cut a kernel: do that part again
                tiles = tiles.where(tiles.start < block - self.longest)
            parts.append(tiles._replace(start=tiles.start + done, end=tiles.end + done))
            done += int(tiles.end[-1])
        return IntervalScores.stack(parts)

    def _tile_block(self, watts: Floats) -> IntervalScores:
        profile = TraceSums(watts, self.tiny_w, self.transitions)
        candidates = Candidates(profile, self.shortest, self.longest)
        texture_sums = self._texture_sums(profile)
        scored: list[IntervalScores] = []
        start, end = candidates.first()
        for turn in range(REFINEMENTS + 1):
            for first in range(0, len(start), CANDIDATES_AT_ONCE):
                batch = slice(first, first + CANDIDATES_AT_ONCE)
                scored.append(self._score(self._opinions(profile, texture_sums, start[batch], end[batch])))
            tiles = self._choose(IntervalScores.stack(scored))
            if turn < REFINEMENTS:
                start, end = candidates.around(np.append(0, tiles.end))
        return self._examine(tiles, self._opinions(profile, texture_sums, tiles.start, tiles.end))

    def _texture_sums(self, profile: TraceSums) -> Floats:
        """Running sums of each kernel's share of the votes on the window around each sample."""
        samples = len(profile.watts)
        width = min(self.window, samples)
        stride = max(width // 2, 1)
        start = np.clip(np.arange(0, samples, stride) + stride // 2 - width // 2, 0, samples - width)
        leaves = self.textures.leaves(profile.describe(start, start + width, TEXTURE))
        return prefix(np.repeat(self.textures.tally(leaves, self.kernels), stride, axis=0)[:samples])

    def _opinions(self, profile: TraceSums, texture_sums: Floats, start: Indices, end: Indices) -> Opinions:
        rows = np.ascontiguousarray(profile.describe(start, end))
        classes = self.kernels + 1
        screened = self.wholes.tally(self.wholes.leaves(rows, slice(SCREENING_TREES)), classes)
        passed = screened[:, -1] < 0.85
        votes, repeats = screened[:, :-1] / 2, np.zeros((len(rows), self.kernels))
        votes[passed] = self.wholes.tally(self.wholes.leaves(rows[passed]), classes)[:, :-1]
        repeats[passed] = self.nearest_runs.chances(rows[passed], self.kernels)
        texture = (texture_sums[end] - texture_sums[start]) / (end - start)[:, None]
        return Opinions(start, end, rows, passed, votes, repeats, texture)
