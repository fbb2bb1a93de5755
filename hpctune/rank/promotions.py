"""Watchers of their own for those followers that turn out to run other code than the observed rank."""

import contextlib
import os
from collections.abc import Callable

from hpctune.rank.children import fork_helper, let_go_of_stderr
from hpctune.rank.followers import Follower
from hpctune.rank.watched_rank import WatchedRank


class Promotions:
    def __init__(self, leader: WatchedRank, watch_rank: Callable[[WatchedRank, int], None]) -> None:
        self._leader, self._watch_rank = leader, watch_rank
        self._watchers: dict[Follower, tuple[int, int]] = {}  # each one's id, and the pipe that ends it

    def start(self, follower: Follower) -> None:
        placement = self._leader.placement._replace(rank=follower.rank, local_rank=follower.note.local_rank)
        rank = self._leader._replace(
            pid=follower.note.pid, placement=placement, has_wrapper=False, old_output_bytes=None
        )
        news, tell = os.pipe()

        def watch() -> None:
            let_go_of_stderr()
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, follower.cpus)
            self._watch_rank(rank, news)

        self._watchers[follower] = fork_helper("hpctune-watcher", watch, (news,)), tell
        os.close(news)

    def end_all_but(self, running: list[Follower]) -> None:
        """Each must be gone before the leader's watcher, whose wrapper waits for the node's last records."""
        for follower in [follower for follower in self._watchers if follower not in running]:
            watcher, tell = self._watchers.pop(follower)
            os.close(tell)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(watcher, 0)
