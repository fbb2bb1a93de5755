"""The rank that a watcher is given."""

from typing import NamedTuple

from hpctune.config.run_options import RunOptions
from hpctune.slurm.placement import Placement

DEFAULT_RATE_HZ = 50.0


class WatchedRank(NamedTuple):
    pid: int
    command: list[str]
    options: RunOptions
    placement: Placement
    has_wrapper: bool = True  # One that has none is running already.
    old_output_bytes: int | None = None  # that the file which --progress reads held before the job began

    @property
    def rate_hz(self) -> float:
        return self.options.sample_rate or DEFAULT_RATE_HZ
