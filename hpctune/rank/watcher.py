"""Starts an observed rank's watcher, with as little as possible between the wrapper and the program."""

import os
import time
from typing import NamedTuple

from hpctune.config.run_options import RunOptions
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.protocol.stderr import describe
from hpctune.sampling.choose import open_sampler
from hpctune.sampling.modules import Modules
from hpctune.sampling.sampler import Sampler
from hpctune.slurm.placement import Placement

DEFAULT_RATE_HZ = 50.0


class WatchedRank(NamedTuple):
    pid: int
    command: list[str]
    options: RunOptions
    placement: Placement
    has_wrapper: bool = True  # if not, it is running already


def watch_rank(rank: WatchedRank, news: int, release: int | None = None) -> None:
    """The job waits until `release` is closed. The wrapper writes to `news`: last of all, the exit status."""
    options, rendezvous = rank.options, Rendezvous(rank.placement)
    rendezvous.folder.mkdir(mode=0o700, exist_ok=True)
    sampler: Sampler | str
    try:
        sampler = open_sampler(
            options.sampler if rank.has_wrapper else "perf",
            rank.pid,
            options.sample_rate or DEFAULT_RATE_HZ,
            Modules(rendezvous.folder.with_name("symbols")),
            is_held=rank.has_wrapper,
        )
    except Exception as error:
        sampler = f"cannot sample the program, so it has no regions: {describe(error)}."
    if release is not None and not options.sets_clocks_at_once:
        os.close(release)
        release = None
    started_s = time.monotonic()

    from hpctune.rank.watch import Watch  # only now, to keep the job's wait short

    Watch(rank, rendezvous, sampler, news).run(started_s, release)
