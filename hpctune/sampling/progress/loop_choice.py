"""Decides which of a Python stack's numbers counts its work. A wrong one would hide a slowdown."""

from dataclasses import dataclass
from typing import NamedTuple

from hpctune.model.settings import CallPath
from hpctune.sampling.python.counters import STEP_NAME, CounterPlace
from hpctune.sampling.python.interpreter import RunningFrame

MIN_LOOKS, MIN_RISES = 10, 3
MIN_RUN_S = 1.2  # A loop that ends sooner is a part of its outer loop's step.
DOUBTFUL_RUN_S = 4.0  # for a number that may as well count polls or hits
SPIN_STEP_S = 0.0005  # A faster loop may be a spin that waits for something else.
POLL_STEP_S = 0.01  # So may a faster one than this, where the samples show polling.
# A slower step may hold several regions, each worth its own setting. The samples get time to find them.
QUICK_STEP_S, GPU_STEP_S = 0.25, 1.5
REGION_SEARCH_STEPS, SHORTEST_REGION_SEARCH_S, LONGEST_REGION_SEARCH_S = 8, 5.0, 20.0
LONGEST_STEP_S = 30.0
_CLOCK_RATES_HZ = (1 / 60, 1 / 30, 0.1, 0.2, 0.5, 1, 2, 4, 5, 10, 20, 50, 100, 200, 500, 1000, 2000)
_CLOCK_LAG_S = 0.02


class SampleFacts(NamedTuple):
    """What the watcher's samples say of the thread."""

    is_measured: bool = False  # Regions that samples and probes have found cover its time already.
    has_marks: bool = False
    uses_gpu: bool = False
    polls: bool = False  # It often asks MPI or a GPU whether something has finished.
    works_alone: bool = False  # It seldom waits, and no other thread or process of the rank is busy.


class ThreadUse(NamedTuple):
    """Totals since the search began."""

    cpu_s: float = 0.0
    queued_s: float = 0.0
    timed_waits: int = 0  # looks that found it in Python's own sleep, or its wait with a timeout
    other_waits: int = 0


@dataclass(eq=False)
class Candidate:
    """A number that has not fallen since it was first seen."""

    path: CallPath
    frame: RunningFrame
    counter: CounterPlace
    value: int
    seen_s: float
    moving_since_s: float = 0.0  # the look before its first rise
    first_step_s: float = 0.0  # as that rise alone gives it
    looks: int = 0
    rises: int = 0
    largest_rise: int = 0
    first_rise: tuple[float, int, ThreadUse] = (0.0, 0, ThreadUse())
    rose_s: float = 0.0

    def add(self, value: int, now_s: float, use: ThreadUse) -> None:
        if value > self.value:
            if not self.rises:
                self.first_rise = now_s, value, use
                self.moving_since_s = self.seen_s
                self.first_step_s = (now_s - self.seen_s) / (value - self.value)
            self.rises, self.rose_s = self.rises + 1, now_s
            self.largest_rise = max(self.largest_rise, value - self.value)
        if self.rises:
            self.looks += 1
        self.value, self.seen_s = value, now_s

    @property
    def key(self) -> tuple[CallPath, CounterPlace]:
        return self.path, self.counter

    @property
    def run_s(self) -> float:
        return self.rose_s - self.first_rise[0]

    @property
    def steps(self) -> int:
        return self.value - self.first_rise[1]

    @property
    def step_s(self) -> float:
        return self.run_s / self.steps if self.steps else self.first_step_s

    @property
    def is_named_step(self) -> bool:
        return bool(STEP_NAME.search(self.counter.name))

    def keeps_time(self) -> bool:
        """Whether it might be a clock's reading. A true count drifts away from any round rate in the end."""
        look_s = self.run_s / self.looks if self.largest_rise == 1 else 0.0
        return any(
            abs(self.steps - rate_hz * self.run_s) <= 1 + rate_hz * _CLOCK_LAG_S
            and (not look_s or abs(self.steps / rate_hz - self.run_s) <= 2 * look_s + _CLOCK_LAG_S)
            for rate_hz in _CLOCK_RATES_HZ
        )

    def is_paced_by_timer(self, use: ThreadUse, now_s: float) -> bool:
        """As a loop that sleeps and looks whether other threads, processes or a GPU have finished."""
        since_s, _, before = self.first_rise
        cpu_s, queued_s, timed_waits, other_waits = (
            now - then for now, then in zip(use, before, strict=True)
        )
        # A bare integer may count the polls in the sleeping part of each step.
        least_share = 0.15 if self.counter.is_iterator or self.is_named_step else 0.7
        return cpu_s < least_share * (now_s - since_s - queued_s) and timed_waits >= other_waits


def is_plausible(candidate: Candidate, facts: SampleFacts) -> bool:
    """All that can be told from its values and from the samples."""
    if candidate.rises < MIN_RISES or candidate.looks < MIN_LOOKS or candidate.run_s < MIN_RUN_S:
        return False
    step_s, is_iterator = candidate.step_s, candidate.counter.is_iterator
    if step_s > LONGEST_STEP_S or (facts.polls and step_s < POLL_STEP_S):
        return False
    may_hold_regions = facts.has_marks or step_s > (GPU_STEP_S if facts.uses_gpu else QUICK_STEP_S)
    search_s = min(max(REGION_SEARCH_STEPS * step_s, SHORTEST_REGION_SEARCH_S), LONGEST_REGION_SEARCH_S)
    if may_hold_regions and (facts.is_measured or candidate.run_s < search_s):
        return False
    if step_s < SPIN_STEP_S:
        return is_iterator and facts.works_alone and candidate.run_s >= DOUBTFUL_RUN_S
    if is_iterator:
        return True
    return (candidate.is_named_step or candidate.run_s >= DOUBTFUL_RUN_S) and not candidate.keeps_time()


def best_of(plausible: list[Candidate]) -> Candidate:
    """The outermost `for` loop, or else the slowest integer: whatever runs inside a step may be a wait."""
    if iterators := [each for each in plausible if each.counter.is_iterator]:
        return min(iterators, key=lambda each: (len(each.path), each.counter.slot))
    return max(plausible, key=lambda each: (each.is_named_step, each.step_s))


def step_number_of(loop: Candidate, others: list[Candidate]) -> Candidate | None:
    """A variable such as `global_step` that keeps up with a `for` loop. It goes on from epoch to epoch."""
    if not loop.counter.is_iterator or loop.step_s < SPIN_STEP_S:
        return None
    twins = [
        each
        for each in others
        if "step" in each.counter.name.lower()
        and each.rises >= MIN_RISES
        and abs(each.steps - loop.steps) <= 1
        and abs(each.run_s - loop.run_s) <= loop.step_s
    ]
    return max(twins, key=lambda each: each.value, default=None)
