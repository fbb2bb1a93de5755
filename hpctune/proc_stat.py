"""The one parser of /proc/PID/stat. It imports nothing of hpctune, so every package may use it."""

import os
from typing import NamedTuple

TICK_S = 1 / os.sysconf("SC_CLK_TCK")


class ProcessStatus(NamedTuple):
    state: bytes  # b"R" while it runs or waits for a CPU, b"T" while it is stopped, b"Z" once it has ended
    parent: int
    flags: int
    user_ticks: int
    cpu_ticks: int
    children_ticks: int  # of the children that it has waited for
    started: int  # in ticks after the boot, which tells it from a later one with the same id
    image: tuple[bytes, ...]  # addresses that an exec changes; empty while they are hidden or in flux
    cpu: int  # on which it last ran
    wait_status: int  # once it has ended


def parse_status(text: bytes) -> ProcessStatus | None:
    # The fields follow the program's name, which may hold spaces and parentheses.
    fields = text.rpartition(b")")[2].split()
    if len(fields) < 50:
        return None
    user_ticks = int(fields[11])
    return ProcessStatus(
        state=fields[0],
        parent=int(fields[1]),
        flags=int(fields[6]),
        user_ticks=user_ticks,
        cpu_ticks=user_ticks + int(fields[12]),
        children_ticks=int(fields[13]) + int(fields[14]),
        started=int(fields[19]),
        image=() if b"0" in fields[23:26] else tuple(fields[23:26]),
        cpu=int(fields[36]),
        wait_status=int(fields[49]),
    )


def read_status(pid: int, tid: int | None = None) -> ProcessStatus | None:
    """None once it is gone. With no thread, the times are those of the whole process."""
    try:
        with open(f"/proc/{pid}/task/{tid}/stat" if tid else f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return parse_status(file.read(4096))
    except OSError:
        return None
