"""The table that `usage` sums. It has a row for each job's part on one node."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

# `id` tells jobs apart across clusters and years. `slowed_s` is the time that `slowdown` was measured over.
_TEXTS = ("id", "job", "node", "user", "account", "partition", "program", "name", "covers")
_FIGURES = ("end_unix_s", "energy_j", "idle_j", "saved_j", "low_j", "high_j", "slowdown", "slowed_s", "bound")
SCHEMA = pa.schema(
    [(name, pa.string()) for name in _TEXTS]
    + [(name, pa.float64()) for name in _FIGURES]
    + [(name, pa.bool_()) for name in ("shared", "partial", "tuned")]
)


@dataclass
class JobParts:
    """The tables can be gone through once, and the counts are complete after that."""

    source: str  # "ledger", "own ledger" or "run folders"
    tables: Iterable[Any] = ()
    simulated: bool = False  # whether any job ran on the virtual node
    has_overlap: bool = False  # whether runs metered one node at the same time
    skipped: int = 0  # lines or folders that could not be read
    simulated_left_out: int = 0
