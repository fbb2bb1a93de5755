"""Finds a job's nodes where the launcher does not number them. Each leaves an empty file in one folder."""

import math
import os
import re
from pathlib import Path

from hpctune.slurm.placement import Placement

QUIET_S = 2.0  # Where the job's size is unknown, the list is used once no node has joined for this long.
PATIENCE_S = 10.0  # A list that is known to lack a node is used after this long.
MAX_WAIT_S = 300.0


class Roster:
    def __init__(self, folder: Path, placement: Placement, number: int) -> None:
        self._folder, self._placement = folder, placement
        self._own = folder / f"node-{number}-of-{placement.local_size or 0}-ranks"
        self._found: dict[int, int] = {}
        self._changed_s = 0.0

    def make_folder(self) -> None:
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def look(self, now_s: float) -> tuple[list[int], float]:
        """The nodes' numbers in ascending order, or none as yet; and the time until the next look."""
        size, node_count = self._placement.size, self._placement.node_count
        if self._placement.node_index is not None and node_count:
            return list(range(node_count)), math.inf
        if not self._found:
            self.make_folder()
            self._own.touch()
        names = (re.fullmatch(r"node-(\d+)-of-(\d+)-ranks", name) for name in os.listdir(self._folder))
        # A node that has ended takes its file away, but keeps its place.
        found = self._found | {int(name[1]): int(name[2]) for name in names if name}
        if found != self._found:
            self._found, self._changed_s = found, now_s
        if len(found) == node_count or (size and sum(found.values()) >= size):
            return sorted(found), math.inf
        quiet_s = now_s - self._changed_s
        wait_s = min(max(0.3, quiet_s / 2), MAX_WAIT_S)
        if quiet_s < (PATIENCE_S if size or node_count else QUIET_S):
            return [], wait_s
        return sorted(found), wait_s

    def withdraw(self) -> None:
        if self._found:
            self._own.unlink(missing_ok=True)
