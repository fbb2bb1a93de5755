"""Finds the workers that a launcher inside the job has started, as torchrun, accelerate and deepspeed do.

Each worker is given a LOCAL_RANK. The processes that a worker starts, such as a DataLoader's, only inherit
it, so they are no ranks.
"""

import os
from itertools import islice

from hpctune.rank.notes import Note
from hpctune.sampling.sampler import Sampler
from hpctune.sampling.threads import child_ids, process_tree, read_proc_file, thread_ids
from hpctune.slurm.placement import Placement, read_process

MAX_PROCESSES = 256  # that one search looks at
SHORTEST_GAP_S, LONGEST_GAP_S = 0.5, 20.0
GAP_SHARE = 0.1  # of the job's age, between two searches


class Workers:
    """Worker 0 is observed in the place of the job's rank. The others follow it, and are not sampled."""

    def __init__(self, job: int, placement: Placement, sampler: Sampler | None, now_s: float) -> None:
        self._job, self._placement, self._sampler = job, placement, sampler
        self._start_s = self._due_s = now_s
        self._known: dict[int, int] = {}

    def find_new(self, now_s: float) -> list[Note]:
        if now_s < self._due_s:
            return []
        self._due_s = now_s + min(max(SHORTEST_GAP_S, GAP_SHARE * (now_s - self._start_s)), LONGEST_GAP_S)
        before, self._known = self._known, later_workers(self._job)
        if self._sampler and self._known != before:
            trees = [process_tree(pid, MAX_PROCESSES) for pid in self._known.values()]
            self._sampler.leave_out({pid for tree in trees for pid in tree})
        # Each of the job's tasks may run a launcher. Counting in steps of their number keeps all ranks apart.
        first, step = self._placement.rank, self._placement.size or 1
        return [
            Note(pid, first + step * local_rank, local_rank)
            for local_rank, pid in self._known.items()
            if before.get(local_rank) != pid
        ]


def later_workers(job: int) -> dict[int, int]:
    """The process ids of all workers but the first, by local rank."""
    parents = [job]
    for parent in islice(parents, MAX_PROCESSES):
        children = [child for tid in thread_ids(parent) for child in child_ids(parent, tid)]
        if not children:
            continue
        inherited = _local_rank(parent)
        workers = {rank: child for child in children if (rank := _local_rank(child)) not in (None, inherited)}
        later = {rank: pid for rank, pid in workers.items() if rank}
        # Under Lightning the script is itself worker 0, and starts a copy of itself for each other one.
        if later and (0 in workers or _operands(parent) in map(_operands, later.values())):
            return later
        parents += children
    return {}


def may_lead(pid: int) -> bool:
    """The processes of PyTorch's DataLoader may be busier than the one that trains."""
    return not read_proc_file(f"{pid}/comm").startswith(b"pt_data_worker")


def busiest_process(pid: int) -> int:
    tree = process_tree(pid)
    return max(filter(may_lead, tree), key=lambda each: tree[each].cpu_ticks, default=pid)


def _local_rank(pid: int) -> int | None:
    _, _, rest = f"\0{read_process(pid, 'environ')}".partition("\0LOCAL_RANK=")
    value = rest.partition("\0")[0]
    return int(value) if value.isdecimal() and len(value) < 6 else None


def _operands(pid: int) -> list[str]:
    """Its arguments, without options and folders."""
    words = read_process(pid, "cmdline").split("\0")[1:]
    return [os.path.basename(word) for word in words if not word.startswith("-")]
