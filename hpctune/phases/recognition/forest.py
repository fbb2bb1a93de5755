"""A forest as plain arrays. scikit-learn grows the trees; storing and using them needs only numpy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpctune.phases.series import Floats

Features = NDArray[np.float32]
BATCH_WALKS = 1 << 15  # This keeps the working arrays in cache.
STEPS_BETWEEN_CHECKS = 4


@dataclass(frozen=True)
class Forest:
    """All trees' nodes in one row. A leaf is its own child, so a walk may safely go on past it."""

    roots: NDArray[np.int32]
    feature: NDArray[np.int16]
    threshold: NDArray[np.float32]
    children: NDArray[np.int32]  # (nodes, 2): where to go at or under the threshold, and over it
    vote: NDArray[np.int16]  # the class that a leaf stands for

    @classmethod
    def from_sklearn(cls, ensemble: Any) -> "Forest":
        """The trees of a fitted ensemble whose classes are small integers."""
        trees = [tree.tree_ for tree in ensemble.estimators_]
        roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
        children = []
        for tree, root in zip(trees, roots, strict=True):
            pairs = np.column_stack([tree.children_left, tree.children_right])
            children.append(root + np.where(pairs < 0, np.arange(tree.node_count)[:, None], pairs))
        exact = np.concatenate([tree.threshold for tree in trees])
        threshold = exact.astype(np.float32)
        return cls(
            roots.astype(np.int32),
            np.concatenate([np.maximum(tree.feature, 0) for tree in trees]).astype(np.int16),
            # Rounding down sends every float32 the way that the exact threshold would.
            np.where(threshold > exact, np.nextafter(threshold, np.float32(-np.inf)), threshold),
            np.concatenate(children).astype(np.int32),
            ensemble.classes_.astype(np.int16)[
                np.concatenate([tree.value[:, 0].argmax(axis=1) for tree in trees])
            ],
        )

    def is_valid(self, features: int, classes: int) -> bool:
        """Whether every walk ends, and stays within the arrays."""
        nodes = np.arange(self.vote.size)
        if not (self.feature.shape == self.threshold.shape == self.vote.shape == nodes.shape):
            return False
        if self.children.shape != (len(nodes), 2) or self.roots.ndim != 1 or not len(self.roots):
            return False
        is_leaf = (self.children == nodes[:, None]).all(axis=1)
        limits = (
            (self.roots, len(nodes)),
            (self.children, len(nodes)),
            (self.feature, features),
            (self.vote, classes),
        )
        return bool((is_leaf | (self.children > nodes[:, None]).all(axis=1)).all()) and all(
            ((values >= 0) & (values < limit)).all() for values, limit in limits
        )

    def leaves(self, rows: Features, trees: int | None = None) -> NDArray[np.int32]:
        """The leaf that each row reaches in each tree, or in the first `trees`: (trees, rows)."""
        roots = self.roots[:trees]
        flat, children = np.ascontiguousarray(rows).ravel(), self.children.ravel()
        reached = np.repeat(roots, len(rows))
        for first in range(0, len(reached), BATCH_WALKS):
            walk = np.arange(first, min(first + BATCH_WALKS, len(reached)))
            node, row = reached[walk].astype(np.intp), walk % len(rows) * rows.shape[1]
            while len(walk):
                for _ in range(STEPS_BETWEEN_CHECKS):
                    over = flat.take(row + self.feature.take(node)) > self.threshold.take(node)
                    node = children.take(2 * node + over).astype(np.intp)
                reached[walk] = node
                going = np.flatnonzero(children.take(2 * node) != node)
                walk, node, row = walk.take(going), node.take(going), row.take(going)
        return reached.reshape(len(roots), len(rows))

    def vote_shares(self, leaves: NDArray[np.int32], classes: int) -> Floats:
        """The share of trees that vote for each class: (rows, classes)."""
        trees, rows = leaves.shape
        cells = self.vote[leaves] + np.arange(rows) * classes
        shares: Floats = np.bincount(cells.ravel(), minlength=rows * classes).reshape(rows, classes) / trees
        return shares

    def votes(self, rows: Features, classes: int, trees: int | None = None) -> Floats:
        return self.vote_shares(self.leaves(rows, trees), classes)
