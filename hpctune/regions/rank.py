"""All the threads and processes of one rank: their profile, and which of them leads."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Literal

from hpctune.regions.tracker import RegionTracker
from hpctune.regions.tree import CallNode, CallStack, CallTree
from hpctune.sampling.sampler import Event, Exec, Hit, Sample

ELECTION_S = 0.5
ELECTION_SAMPLES = 8
# OpenMP's main thread may do less than its workers, and should lead all the same.
LEAD_KEEPS_SHARE = 0.1
RECENT_SAMPLES = 50
IMPORT_SAMPLES = 5

SampleKind = Literal["works", "waits", "polls", "waits for gpu", "another thread"]


class RankTracker:
    """Regions follow one thread, the leading one. The others only add to the profile."""

    def __init__(
        self,
        probe_slots: int,
        window_s: float,
        max_hit_rate_hz: float,
        may_lead: Callable[[int], bool] = lambda pid: True,
    ) -> None:
        self._may_lead = may_lead
        self._kinds: deque[SampleKind] = deque(maxlen=RECENT_SAMPLES)
        self._tree = CallTree()
        self.tracker = RegionTracker(self._tree, probe_slots, window_s, max_hit_rate_hz)
        self.python_functions = self._tree.python_functions
        self.lead: tuple[int, int] | None = None  # process and thread
        self.lead_time_s = 0.0  # sampled since it took the lead, or ran exec
        self.sampled_s = 0.0
        self.hits = 0
        self.threads: set[int] = set()  # seen since the caller last emptied this
        self._profile: dict[CallNode, float] = defaultdict(float)
        self._recent_s: dict[tuple[int, int], float] = defaultdict(float)
        self._recent_samples = 0
        self._elected_s = 0.0
        self._import_samples = 0  # in a row

    def feed(self, event: Event) -> None:
        if isinstance(event, Sample):
            self._sample(event)
        elif isinstance(event, Hit):
            self.hits += event.calls or 1
            if self.lead and event.tid == self.lead[1]:
                self.tracker.hit(event)
        elif isinstance(event, Exec) and self.lead and event.pid == self.lead[0]:
            self._hand_over(None, event.time_s)

    @property
    def is_importing(self) -> bool:
        """Such stacks are deep, always new and costly to read, and hold nothing to tune."""
        return self._import_samples >= IMPORT_SAMPLES

    @property
    def wait_share(self) -> float:
        """Of the leading thread's latest samples."""
        own = len(self._kinds) - self._kinds.count("another thread")
        return self._kinds.count("waits") / max(1, own)

    def recent_share(self, *kinds: SampleKind) -> float:
        """Of the latest samples."""
        return sum(map(self._kinds.count, kinds)) / max(1, len(self._kinds))

    def take_profile(self) -> dict[CallNode, float]:
        """Sampled time by innermost call, since this was last asked."""
        profile, self._profile = self._profile, defaultdict(float)
        return profile

    def _sample(self, sample: Sample) -> None:
        thread = sample.pid, sample.tid
        self._recent_s[thread] += sample.weight_s
        self._recent_samples += 1
        is_due = sample.time_s - self._elected_s > ELECTION_S and self._recent_samples >= ELECTION_SAMPLES
        if self.lead is None or is_due:
            self._elect(sample.time_s)
        position = self.tracker.position
        leads = thread == self.lead
        opener = position.calls[-1] if position and not leads else None
        # Another process has other addresses, which must not replace the leader's.
        foreign = self.lead is not None and sample.pid != self.lead[0]
        stack = self._tree.locate(sample.frames, sample.complete, opener, addressed=not foreign)
        self._profile[stack.calls[-1]] += sample.weight_s
        self.sampled_s += sample.weight_s
        self.threads.add(sample.tid)
        self._kinds.append(_kind_of(stack) if leads else "another thread")
        if leads:
            self.lead_time_s += sample.weight_s
            self._import_samples = self._import_samples + 1 if _is_import(sample) else 0
            self.tracker.sample(sample, stack)

    def _elect(self, time_s: float) -> None:
        sampled_s, self._recent_s = self._recent_s, defaultdict(float)
        self._elected_s, self._recent_samples = time_s, 0
        recent_s = {thread: spent_s for thread, spent_s in sampled_s.items() if self._may_lead(thread[0])}
        if not recent_s:
            return
        floor_s = LEAD_KEEPS_SHARE * max(recent_s.values())
        busy = [thread for thread, spent_s in recent_s.items() if spent_s >= floor_s]
        mains = [thread for thread in busy if thread[0] == thread[1]]
        if self.lead not in (mains or busy):
            self._hand_over(max(mains or busy, key=recent_s.__getitem__), time_s)

    def _hand_over(self, thread: tuple[int, int] | None, time_s: float) -> None:
        self.tracker.interrupt(time_s)
        if not (thread and self.lead and thread[0] == self.lead[0]):
            self._tree.forget_addresses()
            self.lead_time_s = 0.0
        self.lead = thread


def _is_import(sample: Sample) -> bool:
    """A module's top level is named after its file. The first one is the program itself."""
    top_levels = [frame for frame in sample.frames if frame.kind == "python" and frame.name == frame.module]
    return any(frame.is_library for frame in top_levels[1:])


def _kind_of(stack: CallStack) -> SampleKind:
    if stack.polling or stack.gpu == "poll":
        return "polls"
    if stack.gpu:
        return "waits for gpu"
    return "waits" if stack.waiting else "works"
