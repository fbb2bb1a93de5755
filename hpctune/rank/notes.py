"""The files by which ranks that started no Python make themselves known. `bin/hpctune` writes them.

Each launch has a folder on the node, whose name starts with its launcher's process id. It holds:

- `KEY`, the claim: a link to `/proc/PID` of the rank that starts Python for one command. The other ranks with
  that command wait. If the claim goes, or its process ends, each of them starts Python too.
- `KEY.notes/`, which the wrapper makes if it takes followers. Each leaves a note called `PID RANK LOCAL_RANK`
  there, and becomes its program once `go` lies beside it.
- a mark for each run of a rank that is a script, by which the next one is numbered.

All of these are links or empty files, so none can be half written, or exceed a limit on file sizes.
"""

import contextlib
import os
import time
from typing import NamedTuple

VARIABLE = "_HPCTUNE_CLAIM"
STALE_S = 60.0


class Note(NamedTuple):
    pid: int
    rank: int
    local_rank: int


def invite(claim: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(f"{claim}.notes")


def let_start(claim: str) -> None:
    if claim:
        with contextlib.suppress(OSError):
            os.mkdir(f"{claim}.notes/go")


def stop_inviting(claim: str) -> None:
    """Every rank that has become a follower has its note in place after this."""
    if claim:
        with contextlib.suppress(OSError):
            os.rmdir(f"{claim}.notes/go")


def read_notes(claim: str) -> list[Note]:
    notes = []
    with contextlib.suppress(OSError):
        for name in os.listdir(f"{claim}.notes") if claim else ():
            with contextlib.suppress(ValueError):
                pid, rank, local_rank = map(int, name.split())
                notes.append(Note(pid, rank, local_rank))
    return notes


def give_up(claim: str, owner: int) -> None:
    """Ranks that start from now on get a wrapper of their own. A claim that another has made since stays."""
    with contextlib.suppress(OSError):
        if os.readlink(claim) == f"/proc/{owner}":
            _remove(f"{claim}.notes")
            os.unlink(claim)
            os.rmdir(os.path.dirname(claim))


def clear_ended_launches(claim: str) -> None:
    """Removes what other launches have left: their marks, and the claims of killed wrappers."""
    if not claim:
        return
    with contextlib.suppress(OSError), os.scandir(os.path.dirname(os.path.dirname(claim))) as launches:
        for launch in launches:
            with contextlib.suppress(OSError):
                if time.time() - launch.stat().st_mtime > STALE_S and not _is_alive(launch.name):
                    _remove(launch.path)


def _is_alive(launch: str) -> bool:
    """A signal finds even the processes that /proc hides, such as Slurm's under hidepid."""
    pid = launch.partition("-")[0]
    try:
        os.kill(int(pid), 0)
    except PermissionError:
        return True
    except (OSError, ValueError, OverflowError):
        return False
    return True


def _remove(path: str) -> None:
    import shutil  # It is slow to import, so this waits until the program has started.

    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        os.unlink(path)
