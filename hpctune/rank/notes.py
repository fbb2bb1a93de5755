"""The files by which ranks that started no Python make themselves known. `bin/hpctune` writes them.

A wrapper's claim holds `PID RANK`, and a second line once programs that wait for given clocks may start.
Beside it, `CLAIM rank PID` holds a follower's `RANK LOCAL_RANK`.
"""

import contextlib
import os
import time
from typing import NamedTuple

STALE_S = 60.0


class Note(NamedTuple):
    pid: int
    rank: int
    local_rank: int


def take_notes(claim: str) -> list[Note]:
    """Each note is taken once. One that is still being written waits for the next call."""
    folder, name = os.path.split(claim)
    notes = []
    with contextlib.suppress(OSError):
        for entry in os.listdir(folder):
            stem, _, pid = entry.rpartition(" rank ")
            with contextlib.suppress(OSError, ValueError):
                if stem == name:
                    with open(os.path.join(folder, entry), "rb") as file:
                        rank, local_rank = map(int, file.read(64).split())
                    os.unlink(os.path.join(folder, entry))
                    notes.append(Note(int(pid), rank, local_rank))
    return notes


def let_start(claim: str) -> None:
    with contextlib.suppress(OSError), open(claim, "r+b") as file:
        file.seek(0, os.SEEK_END)
        file.write(b"go\n")


def give_up(claim: str) -> None:
    """Ranks that start from now on get a wrapper of their own. What killed runs have left goes too."""
    if not claim:
        return
    with contextlib.suppress(OSError):
        os.unlink(claim)
    with contextlib.suppress(OSError), os.scandir(os.path.dirname(claim)) as entries:
        for entry in entries:
            with contextlib.suppress(OSError), open(entry, "rb") as file:
                pid = entry.name.rpartition(" rank ")[2]
                pid = pid if pid.isdecimal() else os.fsdecode(file.read(64).partition(b" ")[0])
                if time.time() - entry.stat().st_mtime > STALE_S and not os.path.exists(f"/proc/{pid}/stat"):
                    os.unlink(entry)
