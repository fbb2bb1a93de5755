"""Samples the followers in turn: for their profile, their waiting, and whether they run the same code."""

from collections import defaultdict
from collections.abc import Callable

from hpctune.model.errors import HpctuneError
from hpctune.model.events import Waited
from hpctune.model.settings import CallPath
from hpctune.protocol import messages
from hpctune.rank.followers import Follower, Followers
from hpctune.rank.observer import Observer
from hpctune.rank.spot_check import RankProfile, SpotCheck
from hpctune.regions.stacks import WAIT

FIRST_VISIT_S = 1.0
VISIT_S = 1.9  # four beats
PAUSE_SHARE = 0.15  # of the job so far, between two visits,
MAX_PAUSE_S = 30.0  # up to this
MIN_WORK_S = 0.3  # sampled outside waits, to judge a rank's likeness by
ALIKE_SHARE = 0.2  # of that work, in functions that its leader runs too
WAITING_SHARE = 0.4


class Visits:
    """`at_once` followers are sampled at a time. One that seems odd, or mostly waits, gets a second look."""

    def __init__(
        self,
        followers: Followers,
        observer: Observer,
        send: Callable[[messages.FromWatcher], None],
        at_once: int,
        now_s: float,
    ) -> None:
        self._followers, self._observer, self._send, self._at_once = followers, observer, send, at_once
        self._checks: dict[Follower, SpotCheck] = {}
        self._visited_s: dict[Follower, float] = defaultdict(float)
        self._to_revisit: set[Follower] = set()
        self._functions: dict[int, set[str]] = {}  # of each rank that a visit has promoted
        self._start_s = self._began_s = self._ended_s = self._collected_s = now_s
        self._due_s = now_s + FIRST_VISIT_S

    @property
    def is_under_way(self) -> bool:
        """Then `tend` is due twice a second, or samples are lost."""
        return bool(self._checks)

    def tend(self, now_s: float) -> None:
        if not self._checks:
            if now_s >= self._due_s:
                self._begin(now_s)
        elif now_s - self._began_s >= VISIT_S:
            self.finish(now_s)
        elif now_s - self._collected_s > 0.25:
            self._collected_s = now_s
            for check in self._checks.values():
                check.collect()

    def finish(self, now_s: float) -> None:
        checks, self._checks = self._checks, {}
        # Together the visited ranks weigh as much in the profile as the one that is always observed.
        weight = (now_s - self._ended_s) / max(now_s - self._began_s, VISIT_S) / max(len(checks), 1)
        for follower, profile in [(follower, check.finish()) for follower, check in checks.items()]:
            # A visit cannot read Python's frames, so its stacks are not those of the leader.
            stacks = (
                [] if profile.runs_python else [(path, weight * time_s) for path, time_s in profile.stacks]
            )
            self._send(messages.Followed(visited=follower.rank, stacks=stacks))
            self._tell_waits(follower, profile, now_s - self._began_s)
            self._judge(follower, profile)
        pause_s = min(PAUSE_SHARE * (now_s - self._start_s), MAX_PAUSE_S)
        self._ended_s, self._due_s = now_s, now_s if self._to_revisit else now_s + pause_s

    def _begin(self, now_s: float) -> None:
        waiting = [follower for follower in self._followers.running if follower.leader != follower.rank]
        self._to_revisit &= set(waiting)
        waiting.sort(key=lambda follower: (follower not in self._to_revisit, self._visited_s[follower]))
        self._began_s, self._due_s = now_s, now_s + VISIT_S
        for follower in waiting[: self._at_once]:
            self._visited_s[follower] = now_s
            self._followers.inspect(follower, now_s)
            try:
                self._checks[follower] = SpotCheck(follower.pid, self._observer.modules)
            except (HpctuneError, OSError):  # It has ended, or hides from its own user.
                self._to_revisit.discard(follower)

    def _tell_waits(self, follower: Follower, profile: RankProfile, duration_s: float) -> None:
        regions, sampled_s = self._observer.regions, sum(time_s for _, time_s in profile.stacks)
        region_s: dict[CallPath, float] = defaultdict(float)
        waited_s: dict[CallPath, float] = defaultdict(float)
        for path, time_s in profile.stacks:
            inside = [region for region in regions if path[: len(region)] == region]
            if inside or len(regions) == 1:
                region = max(inside or regions, key=len)
                region_s[region] += time_s
                if path[-1] == WAIT:
                    waited_s[region] += time_s
        for region, time_s in region_s.items():
            self._send(
                Waited(follower.rank, region, duration_s * time_s / sampled_s, waited_s[region] / time_s)
            )

    def _judge(self, follower: Follower, profile: RankProfile) -> None:
        work = [(path[-1], time_s) for path, time_s in profile.stacks if path[-1] != WAIT]
        work_s, is_second_look = sum(time_s for _, time_s in work), follower in self._to_revisit
        self._to_revisit.discard(follower)
        mostly_waits = profile.wait_share > WAITING_SHARE and not follower.is_placed
        can_compare = work_s >= MIN_WORK_S and not profile.runs_python
        if can_compare and self._observer.functions and follower.odd_since_s is None:
            known = {self._followers.leader_rank: self._observer.functions} | self._functions
            shared_s = {
                rank: sum(time_s for name, time_s in work if name in functions)
                for rank, functions in known.items()
            }
            leader = next((rank for rank in known if shared_s[rank] > ALIKE_SHARE * work_s), None)
            if leader is None and not is_second_look:
                self._to_revisit.add(follower)
                return
            if leader is None and (leader := self._followers.promote(follower)) is not None:
                self._functions[leader] = {name for name, _ in work}
            self._followers.place(follower, leader)
        if mostly_waits and not is_second_look:
            self._to_revisit.add(follower)
