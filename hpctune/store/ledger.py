"""A site's ledger: one line for each job on each node. See docs/formats/ledger.md."""

import os
import time
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from hpctune.model.text import plain
from hpctune.store.run_folder.layout import file_safe

VERSION = 2
CLAIM_VERSION = 1
END = "."  # This is the last column, which a torn line lacks.
MAX_TEXT = 128
MAX_CLAIM_BYTES = 1 << 20  # This holds some 5,000 steps of one job on one node.
OWN_JOBS = "by-user"

Figure = Annotated[float, Meta(ge=-1e15, le=1e15)]


class LedgerLine(Struct, kw_only=True):
    """The columns, in their order. Those that begin with `claimed_` come from the job's user."""

    cluster: str
    job: int
    node: str
    start_unix_s: float | None  # None where no prolog ran
    end_unix_s: float
    restarts: int = 0
    array_task: str = ""
    uid: int
    user: str
    account: str = ""
    partition: str = ""
    name: str = ""
    energy_j: float | None = None
    covers: str = ""  # the kinds of meter behind that
    shared: bool = False  # so the energy is an estimated share of the node's
    idle_before_j: float | None = None  # since the node last had a job
    claimed_program: str = ""
    claimed_tuned_s: float | None = None
    claimed_saved_j: float | None = None
    claimed_saved_low_j: float | None = None
    claimed_saved_high_j: float | None = None
    claimed_slowdown_percent: float | None = None
    claimed_bound_percent: float | None = None  # None where no run had a bound
    claimed_runtime_s: float | None = None  # of the runs that the slowdown is the mean of
    partial: bool = False  # `energy_j` lacks a part of the node, or a stretch of the job


# The columns of each version of the format. Version 2 added the last three.
COLUMNS = {1: LedgerLine.__struct_fields__[:22], 2: LedgerLine.__struct_fields__}


class Claim(Struct, frozen=True, kw_only=True):
    """What one run says of itself on one node."""

    version: Annotated[int, Meta(ge=1, le=CLAIM_VERSION)] = CLAIM_VERSION
    program: str
    started_unix_s: Figure
    runtime_s: Annotated[float, Meta(ge=0, le=1e9)]
    tuned_s: Annotated[float, Meta(ge=0, le=1e9)]
    saved_j: tuple[Figure, Figure, Figure] | None  # with the ends of its interval
    slowdown_percent: Annotated[float, Meta(ge=-100, le=10_000)] | None
    bound_percent: Annotated[float, Meta(ge=0, le=10_000)] | None = None  # None for a policy that has none


def claim_name(job_id: str, node: str) -> str:
    return f"claim-{file_safe(job_id)}-{file_safe(node)}"


def encode(line: LedgerLine) -> bytes:
    def cell(value: object) -> str:
        if isinstance(value, str):
            return plain(value[:MAX_TEXT])[:MAX_TEXT]
        return "" if value is None else f"{value:.3f}" if isinstance(value, float) else f"{value:d}"

    return "\t".join([*map(cell, msgspec.structs.astuple(line)), END]).encode() + b"\n"


def append(ledger: Path, line: LedgerLine, *, is_open: bool) -> None:
    """Only this node writes to its file, so no file system needs a lock or an atomic append."""
    month = ledger / time.strftime("%Y-%m", time.gmtime(line.end_unix_s))
    month.mkdir(0o755, exist_ok=True)
    path = month / f"{file_safe(line.cluster)}+{file_safe(line.node)}.v{VERSION}.tsv"
    descriptor = os.open(
        path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o644 if is_open else 0o600
    )
    with open(descriptor, "ab") as file:
        data = encode(line)
        tail = os.pread(descriptor, 8192, max(0, os.fstat(descriptor).st_size - 8192))
        last = tail.rstrip(b"\n").rpartition(b"\n")[2]
        # A writer that died may have left this very line, or a part of any.
        if last.split(b"\t")[:5] != data.split(b"\t")[:5] or not last.endswith(f"\t{END}".encode()):
            is_torn = bool(tail) and not tail.endswith(b"\n")
            file.write(b"\n" + data if is_torn else data)
            file.flush()
            os.fsync(descriptor)
