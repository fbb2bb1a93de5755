"""Reads version 1 of the learned maps, which held one case, and each effect with its variance."""

from typing import Annotated

from msgspec import Meta, Struct

from hpctune.model.settings import CallPath, Setting
from hpctune.store.learned.records import (
    Case,
    LearnedFile,
    Positive,
    QMap,
    RegionMemory,
    StoredEvidence,
    UnixTime,
)

LogRatio = Annotated[float, Meta(gt=-20, lt=20)]


class _MemoryV1(Struct):
    path: CallPath
    chosen: Setting
    evidence: list[
        tuple[Setting, LogRatio, Positive, LogRatio, Positive]
    ]  # time and power, each with a variance
    shared_variances: tuple[Positive, Positive]  # of the error that all of them share
    reference: tuple[float, float]


class _MapsV1(Struct):
    q_maps: list[QMap] = []
    memories: list[_MemoryV1] = []


class LearnedFileV1(Struct, kw_only=True):
    build_id: str
    cpu_model: str
    program: str
    saved_unix_s: UnixTime
    learned: _MapsV1

    def upgraded(self) -> LearnedFile:
        memories = list(map(_upgraded, self.learned.memories))
        case = Case("input 1", False, memories, self.learned.q_maps, runs=1, used_unix_s=self.saved_unix_s)
        return LearnedFile(
            build_id=self.build_id,
            cpu_model=self.cpu_model,
            program=self.program,
            saved_unix_s=self.saved_unix_s,
            cases=[case],
        )


def _upgraded(old: _MemoryV1) -> RegionMemory:
    rows = list({row[0]: row for row in old.evidence[:512]}.values())
    time = _evidence([row[1:3] for row in rows], old.shared_variances[0])
    power = _evidence([row[3:5] for row in rows], old.shared_variances[1])
    # Its watts included the power offset, so they cannot be set against today's metered ones.
    return RegionMemory(
        old.path, old.chosen, (old.reference[0], 0.0), "", [row[0] for row in rows], time, power
    )


def _evidence(effects: list[tuple[float, float]], shared_variance: float) -> StoredEvidence:
    """The covariance is a diagonal plus a constant, which Sherman and Morrison's formula inverts."""
    weights = [1 / max(variance, 1e-9) for _, variance in effects]
    common = shared_variance / (1 + shared_variance * sum(weights))
    rows = [
        [(a if i == j else 0) - common * a * b for j, b in enumerate(weights)] for i, a in enumerate(weights)
    ]
    pull = [sum(weight * value for weight, (value, _) in zip(row, effects, strict=True)) for row in rows]
    return StoredEvidence([weight for row in rows for weight in row], pull)
