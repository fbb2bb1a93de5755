"""Notices that a program starts ranks by itself, on nodes that then have no agent."""

import os

from hpctune.sampling.threads import process_tree, program_name
from hpctune.slurm.placement import Placement

LOOK_EVERY_S = 2.0


class OwnLaunches:
    """It looks for srun, which mpirun and mpiexec also start to reach the other nodes of a job."""

    def __init__(self, pid: int, placement: Placement) -> None:
        self._pid = pid
        self._may_launch = placement.size == 1 and os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
        self._look_s = 0.0

    def finds_first(self, now_s: float) -> bool:
        if not self._may_launch or now_s < self._look_s:
            return False
        self._look_s = now_s + LOOK_EVERY_S
        self._may_launch = "srun" not in map(program_name, process_tree(self._pid))
        return not self._may_launch
