"""Decides what a job is filed under in its record, the ledger and the learned settings.

That is the first program to do real work, and never a launcher such as torchrun. If the script that started
this program goes on to start another, the job is filed under the script.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress

from hpctune.proc_stat import TICK_S, read_status
from hpctune.protocol.messages import Program
from hpctune.rank.workers import busiest_process
from hpctune.sampling.identity import ProgramIdentity, identify_program
from hpctune.sampling.modules import Modules
from hpctune.sampling.threads import process_tree

WORK_S = 0.3  # A process counts as a program once it has used this much CPU time.
LAUNCHER_WORK_S = 15.0  # A launcher that uses this much does the work itself.
LOOK_AGAIN_FACTOR = 8


class JobName:
    def __init__(self, job: int, command: list[str], ranks: int | None, modules: Modules | None) -> None:
        self._job, self._modules = job, modules or Modules()
        self._command = _digest(command, ranks)
        self._first: ProgramIdentity | None = None
        self._first_pid = 0
        self._scripts: dict[int, ProgramIdentity] = {}  # that started the first program, nearest first
        self._pid, self._cpu_s, self._due_s = 0, 0.0, WORK_S
        self._judged: set[int] = set()

    def look(self, leading: tuple[int, float] | None) -> Program | None:
        """Gives the job's name if that is new. `leading` is the sampler's busy process and its CPU time."""
        if self._first and not self._scripts:
            return None
        for pid, cpu_s in self._candidates(*(leading or self._busiest_process())):
            if program := self._judge(pid, cpu_s):
                return program
        return None

    def _candidates(self, leading_pid: int, leading_cpu_s: float) -> Iterator[tuple[int, float]]:
        """The processes that have newly done enough work, each with its CPU time."""
        if leading_pid != self._pid or leading_cpu_s < self._cpu_s:
            self._due_s = WORK_S
        self._pid, self._cpu_s = leading_pid, leading_cpu_s
        if leading_cpu_s >= self._due_s:
            self._due_s = LOOK_AGAIN_FACTOR * leading_cpu_s
            self._judged.add(leading_pid)
            yield leading_pid, leading_cpu_s
        if self._first and read_status(self._first_pid):
            return
        # A process takes up to a second to win the sampler's lead, and a short program is gone by then.
        tree = process_tree(self._job)
        self._judged &= tree.keys()
        for pid, status in tree.items():
            if pid not in self._judged and status.cpu_ticks * TICK_S >= WORK_S:
                self._judged.add(pid)
                yield pid, status.cpu_ticks * TICK_S

    def _judge(self, pid: int, cpu_s: float) -> Program | None:
        line = self._identify_line(pid)
        if pid not in line:
            return None
        owner = _owner(line)
        if owner == pid and line[pid].is_launcher and cpu_s < LAUNCHER_WORK_S:
            return None
        return self._name_script(line) if self._first else self._name_first(owner, line)

    def _busiest_process(self) -> tuple[int, float]:
        pid = busiest_process(self._job)
        status = read_status(pid)
        return pid, status.cpu_ticks * TICK_S if status else 0.0

    def _identify_line(self, pid: int) -> dict[int, ProgramIdentity]:
        """The process and its ancestors within the job, nearest first."""
        pids = [pid]
        while pids[-1] != self._job:
            if not (status := read_status(pids[-1])):
                pids = [pid]  # It has lost its parent, as a daemon does.
                break
            pids.append(status.parent)
        return {each: program for each in pids if (program := identify_program(each, self._modules))}

    def _name_first(self, pid: int, line: dict[int, ProgramIdentity]) -> Program:
        first = line[pid]
        self._first, self._first_pid = first, pid
        above = list(line.items())[list(line).index(pid) + 1 :]
        self._scripts = {
            each: program
            for each, program in above
            if program.script and not program.is_launcher and program.key != first.key
        }
        return Program(first.key, first.name, self._command, [each.key for each in self._scripts.values()])

    def _name_script(self, line: dict[int, ProgramIdentity]) -> Program | None:
        # What the first program starts, such as a compiler, is part of it.
        if self._first in line.values() or self._first_pid in line:
            return None
        script = next((program for each, program in self._scripts.items() if each in line), None)
        if script is None:
            return None
        self._scripts = {}
        return Program(script.key, script.name, self._command)


def _owner(line: dict[int, ProgramIdentity]) -> int:
    """An interpreter's helpers, such as those of `multiprocessing`, have no script of their own."""
    (pid, program), *above = line.items()
    for parent_pid, parent in above:
        is_helper = not program.script or program.script.startswith(("-c ", "-m joblib."))
        if not (is_helper and parent.script and parent.build_id == program.build_id):
            break
        pid, program = parent_pid, parent
    return pid


def _digest(command: list[str], ranks: int | None) -> str:
    """Many programs take their input from the working directory, so that is part of the command."""
    folder = ""
    with suppress(OSError):
        folder = os.getcwd()
    return hashlib.sha256(ascii((command, folder, ranks)).encode()).hexdigest()[:16]
