"""Starts an observed rank's watcher, with as little as possible between the wrapper and the program."""

import os
import stat
import time

from hpctune.protocol.rendezvous import Rendezvous
from hpctune.protocol.stderr import describe
from hpctune.rank.watched_rank import WatchedRank
from hpctune.sampling.choose import open_sampler
from hpctune.sampling.modules import Modules
from hpctune.sampling.proc import ProcSampler
from hpctune.sampling.sampler import Sampler


def watch_rank(rank: WatchedRank, news: int, release: int | None = None) -> None:
    """The job waits until `release` is closed. The wrapper writes to `news`: last of all, the exit status."""
    options, rendezvous = rank.options, Rendezvous(rank.placement)
    rendezvous.folder.mkdir(mode=0o700, exist_ok=True)
    if options.progress and rank.has_wrapper:
        rank = rank._replace(old_output_bytes=_size(options.progress_file or f"/proc/{rank.pid}/fd/1"))
    sampler: Sampler | str
    try:
        sampler = open_sampler(
            options.sampler if rank.has_wrapper else "perf",
            rank.pid,
            rank.rate_hz,
            Modules(),
            is_held=rank.has_wrapper,
        )
    except Exception as error:
        sampler = f"cannot sample the program, so it has no regions: {describe(error)}."
        if options.progress:  # Printed lines need no samples, and this sampler needs no rights.
            sampler = ProcSampler(
                rank.pid, rank.rate_hz, Modules(), f"cannot sample the program: {describe(error)}."
            )
    if release is not None and not options.sets_clocks_at_once:
        os.close(release)
        release = None
    started_s = time.monotonic()

    from hpctune.rank.watcher import Watcher  # It is imported only now, since the job waits.

    Watcher(rank, rendezvous, sampler, news, watch_rank).run(started_s, release)


def _size(path: str) -> int | None:
    """None for what is no ordinary file."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return status.st_size if stat.S_ISREG(status.st_mode) else None
