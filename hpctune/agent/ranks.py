"""The ranks of one node: which have come, which are observed, and how they ended."""

from dataclasses import dataclass


@dataclass
class RankEnds:
    interrupted: bool = False
    without_status: int = 0
    failure: int | None = None  # the first exit status that was not 0
    _is_unknown: bool = False

    def add(self, exit_status: int | None) -> None:
        """None means that the rank may well have failed: its wrapper was killed, or it vanished early."""
        if exit_status is None:
            self._is_unknown = True
        elif exit_status != 0 and self.failure is None:
            self.failure = exit_status

    @property
    def exit_status(self) -> int | None:
        """Of the node, once all of its ranks have ended."""
        if self.failure is not None:
            return self.failure
        return None if self._is_unknown else 0


class NodeRanks:
    def __init__(self, node_number: int | None) -> None:
        self.node_number = node_number
        self.joined_s: dict[int, float] = {}
        self.observed: set[int] = set()
        self.wrapped: set[int] = set()  # Their wrappers still run, and will tell an exit status.
        self.ends = RankEnds()
        self._followers: dict[int, list[int]] = {}  # by their watcher's rank

    def add(self, rank: int, local_rank: int, time_s: float) -> None:
        self.joined_s[rank] = time_s
        # Where the launcher does not number the nodes, each goes by its first rank, whenever that joins.
        if self.node_number is None and local_rank == 0:
            self.node_number = rank

    def add_follower(self, leader: int, rank: int, local_rank: int, time_s: float) -> None:
        self._followers.setdefault(leader, []).append(rank)
        self.add(rank, local_rank, time_s)

    def with_followers(self, rank: int) -> list[int]:
        return [rank, *self._followers.get(rank, ())]

    def end_wrapper(self, rank: int, exit_status: int | None) -> None:
        self.ends.add(exit_status)
        self.wrapped.discard(rank)
