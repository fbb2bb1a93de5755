"""What root learns from /proc. It reads only what the kernel writes there, and no user's file."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpctune.proc_stat import read_status
from hpctune.store.journal import Ownership

PROC = Path("/proc")


class Holder(NamedTuple):
    pid: int
    uid: int
    path: str


def _processes() -> Iterator[tuple[int, int, bytes]]:
    """Each one's id, real user and name. A folder's owner would not do: a process can make that root."""
    for pid in filter(str.isdecimal, os.listdir(PROC)):
        with suppress(OSError), open(f"/proc/{pid}/status", "rb", buffering=0) as status:
            if found := re.match(rb"Name:\t([^\n]*).*?\nUid:\t(\d+)", status.read(1024), re.DOTALL):
                yield int(pid), int(found[2]), found[1]


def _steps() -> dict[int, str]:
    """The process of each step on this machine, with its job."""
    steps = {}
    for pid, uid, name in _processes():
        if uid == 0 and name == b"slurmstepd":
            with suppress(OSError):
                if found := re.search(rb"\[(\d+)\.", (PROC / f"{pid}/cmdline").read_bytes()):
                    steps[pid] = found[1].decode()
    return steps


def running_jobs() -> set[str]:
    """The jobs with a step on this machine, suspended or not. Every hook asks, so Slurm is spared."""
    return set(_steps().values())


def job_of(pid: int) -> str | None:
    """By its cgroup, or else by the step that it descends from. None if neither tells."""
    steps = _steps()
    with suppress(OSError):
        if found := re.search(r"/job_(\d+)\b", (PROC / f"{pid}/cgroup").read_text(errors="replace")):
            return found[1]
        while pid > 1 and pid not in steps and (status := read_status(pid)):
            pid = status.parent
    return steps.get(pid)


def cpu_s_by_step() -> dict[str, dict[int, float]]:
    """By job and step: the CPU time of the step's descendants, living or waited for."""
    ticks: dict[int, int] = {}
    children = defaultdict[int, list[int]](list)
    for pid in map(int, filter(str.isdecimal, os.listdir(PROC))):
        if status := read_status(pid):
            ticks[pid] = status.cpu_ticks + status.children_ticks
            children[status.parent].append(pid)
    jobs = defaultdict[str, dict[int, float]](dict)
    for step, job_id in _steps().items():
        family = [step]
        for pid in family:
            family += children.pop(pid, ())
        jobs[job_id][step] = sum(ticks.get(pid, 0) for pid in family) / os.sysconf("SC_CLK_TCK")
    return dict(jobs)


def busy_s() -> float:
    """The CPU time of all processes since boot."""
    with (PROC / "stat").open("rb") as file:
        return sum(map(int, file.readline().split()[1:4])) / os.sysconf("SC_CLK_TCK")


def holders(granted: list[Ownership], deadline_s: float) -> list[Holder]:
    """Users' processes that have a granted file open in a way that its usual owner and mode forbid.

    Raises TimeoutError at the monotonic deadline, so that no number of descriptors can hold up a hook.
    """
    if not granted:
        return []
    by_inode = {}
    for file in granted:
        with suppress(OSError):
            status = os.stat(file.path)
            by_inode[status.st_dev, status.st_ino] = file
    names, inodes = {os.path.basename(file.path) for file in granted}, {inode for _, inode in by_inode}
    found = []
    for pid, uid, _ in _processes():
        if uid == 0:
            continue
        for link in _descriptors(pid):
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"process {pid} of user {uid} has too many open files to check")
            if _may_be_granted(link, names, inodes) and (path := _forbidden_path(link, uid, by_inode)):
                found.append(Holder(pid, uid, path))
                break
    return found


def _descriptors(pid: int) -> Iterator[str]:
    """Those of every thread: each may have a table of its own, and the main one may have exited."""
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                folder = f"/proc/{pid}/task/{thread}/fd"
                yield from (f"{folder}/{number}" for number in os.listdir(folder))


def _may_be_granted(link: str, names: set[str], inodes: set[int]) -> bool:
    """Goes by what /proc itself knows, since a stat of every open file could hang on a dead file server."""
    with suppress(OSError):
        target = os.readlink(link)
        if os.path.basename(target) in names:
            return True
        if target.startswith("/"):  # A bind mount gives a file another name. Linux 5.14 shows its inode.
            with open(link.replace("/fd/", "/fdinfo/"), "rb", buffering=0) as info:
                found = re.search(rb"\nino:\t(\d+)", info.read(256))
            return found is not None and int(found[1]) in inodes
    return False


def _forbidden_path(link: str, uid: int, by_inode: Mapping[tuple[int, int], Ownership]) -> str:
    with suppress(OSError):
        status = os.stat(link)
        file = by_inode.get((status.st_dev, status.st_ino))
        access = os.lstat(link).st_mode >> 6 & 0o6  # A link's own mode tells how the file was opened.
        if file and file.uid != uid and access & ~file.mode:
            return file.path
    return ""
