"""The method of Granados et al., "Phase Recognition from Power Traces of HPC Workloads" (2016)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.phases.options import LabelOptions, TrainOptions
from hpctune.phases.paper import features as statistics
from hpctune.phases.recognition.candidates import longest_path
from hpctune.phases.recognition.forest import Features, Forest
from hpctune.phases.segmentation.detectors import DETECTORS
from hpctune.phases.series import Floats, Indices
from hpctune.phases.table import Span
from hpctune.phases.training.examples import Example

TREES = 500  # The paper gives no number, and this is the default of R's randomForest.
MAX_CANDIDATE_SAMPLES = 2e9  # This many samples, summed over the candidates, take some minutes.
BATCH_CANDIDATES = 512


@dataclass(frozen=True)
class PaperRecogniser:
    forest: Forest
    training_leaves: NDArray[np.int32]  # (trees, training traces)
    training_kernel: NDArray[np.int16]
    dft_samples: int

    @classmethod
    def train(
        cls, examples: Sequence[Example], labels: Sequence[str], options: TrainOptions
    ) -> "PaperRecogniser":
        from sklearn.ensemble import RandomForestClassifier  # The import takes seconds.

        pieces = [
            (example.watts[span.start : span.end], span.label)
            for example in examples
            for span in example.kernels
        ]
        rows = _describe([watts for watts, _ in pieces], options.dft_samples)
        kernel = np.searchsorted(labels, [label for _, label in pieces]).astype(np.int16)
        forest = Forest.from_sklearn(
            RandomForestClassifier(TREES, random_state=options.seed).fit(rows, kernel)
        )
        return cls(forest, forest.leaves(rows), kernel, options.dft_samples)

    def is_valid(self, kernels: int) -> bool:
        TrainOptions(dft_samples=self.dft_samples)  # This raises an error if it is out of range.
        shape = (*self.forest.roots.shape, *self.training_kernel.shape)
        return self.forest.is_valid(statistics.FEATURES, kernels) and self.training_leaves.shape == shape

    def label(
        self, watts: Floats, labels: Sequence[str], options: LabelOptions
    ) -> tuple[list[Span], Indices]:
        """The phases, and the change points that they were chosen from."""
        edges = DETECTORS[options.detector or "wild"](watts)
        if options.adjacent_only:
            start, end = edges[:-1], edges[1:]
        else:
            before = np.arange(1, len(edges))
            if np.diff(edges) @ (before * before[::-1].astype(float)) > MAX_CANDIDATE_SAMPLES:
                raise HpctuneError(
                    f"all pairs of {len(edges):,} change points are too many for the paper's method: "
                    "use the default method, or --adjacent-only."
                )
            start, end = edges[np.array(np.triu_indices(len(edges), 1))]
        phases = [watts[first:last] for first, last in zip(start, end, strict=True)]
        scored = [
            self.recognise(phases[first : first + BATCH_CANDIDATES], len(labels))
            for first in range(0, len(phases), BATCH_CANDIDATES)
        ]
        kernel, certainty, proximity = map(np.concatenate, zip(*scored, strict=True))
        score = (certainty + proximity) / 2
        path = longest_path(start, end, (end - start) * score)
        return [Span(int(start[i]), int(end[i]), labels[kernel[i]], float(score[i])) for i in path], edges

    def recognise(self, phases: Sequence[Floats], kernels: int) -> tuple[Indices, Floats, Floats]:
        """Each phase's winning kernel, certainty and proximity."""
        leaves = self.forest.leaves(_describe(phases, self.dft_samples))
        votes = self.forest.vote_shares(leaves, kernels)
        winner = votes.argmax(axis=1)
        proximity = np.zeros(len(phases))
        for kernel in np.unique(winner):
            known = np.ascontiguousarray(self.training_leaves[:, self.training_kernel == kernel].T)
            for index in np.flatnonzero(winner == kernel):
                shared = np.count_nonzero(known == leaves[:, index].copy(), axis=1)
                proximity[index] = shared.max(initial=0) / len(leaves)
        return winner, votes.max(axis=1), proximity


def _describe(phases: Sequence[Floats], dft_samples: int) -> Features:
    return np.array([statistics.paper_features(watts, dft_samples) for watts in phases], dtype=np.float32)
