"""Finds out which calls last long enough for a region: over 100 ms.

Samples only nominate a call, since many short visits in a row look like one long one. A probe on its
entry then counts the visits. Where no probe can, the lengths of its unbroken runs of samples decide.
"""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from hpctune.regions.averages import variation
from hpctune.regions.stacks import WAIT
from hpctune.regions.tree import LONG_VISIT_S, CallNode, CallStack

ENOUGH_ENTRIES = 5
# Both are counted in lengths of a long visit: the time in visits that a probe saw begin, and with no hit.
ENOUGH_PROBED, ENOUGH_UNENTERED = 2.5, 3.0
UNDECIDED_FOR_S = 3.0
MAX_STRAY_HITS = 64  # entries by other paths, each of which costs the job a trap
ENOUGH_RUNS, ENOUGH_EQUAL_RUNS = 5, 3
EQUAL_RUNS_VARIATION = 0.1
SURELY_LONG_FACTOR = 1.5  # A program's rhythm can beat with the sampler's, and lengthen the runs.
ENDLESS_RUN_S = 1.5


class _SampleRun(NamedTuple):
    """Unbroken samples in a call."""

    call: CallNode
    began_s: float  # of the call's own time
    since_s: float  # on the clock


class _VisitEvidence:
    def __init__(self) -> None:
        self.seen_s = 0.0  # of the thread's sampled time, which a busy machine does not stretch
        self.probed_s = 0.0  # in the visits whose entries were counted
        self.entries = self.stray_hits = 0
        self.unentered_s: float | None = 0.0  # since the probe was armed; None after its first hit
        self.runs_s: deque[float] = deque(maxlen=16)


class VisitLengths:
    def __init__(self, can_probe: bool, long_s: float = LONG_VISIT_S) -> None:
        self.long_s = long_s
        self._surely_long_s = long_s + (ENOUGH_UNENTERED - 1) * LONG_VISIT_S
        self.long_calls: list[CallNode] = []
        self._can_probe = can_probe
        self._sampled_visits_s: dict[CallNode, list[float]] = {}
        self._open: dict[CallNode, _VisitEvidence] = {}
        self._armed: set[CallNode] = set()
        self._retry_at_s: dict[CallNode, float] = {}  # of the call's own time
        self._sampled_s = self._undecided_s = 0.0
        self._runs: list[_SampleRun] = []  # one for each call on the stack

    def sample(self, stack: CallStack, weight_s: float, time_s: float, *, is_sparse: bool) -> None:
        """Call this before the sample's time is added to the tree. A sparse sample is no evidence."""
        self._sampled_s += weight_s
        if is_sparse:
            self._runs = [_SampleRun(call, call.time_s + weight_s, time_s) for call in stack.calls]
            self._open.clear()
            return
        shared = 0
        for run, call in zip(self._runs, stack.calls, strict=False):
            if run.call is not call:
                break
            shared += 1
        for call, began_s, _ in self._runs[shared:]:
            if call in self._open:
                self._open[call].runs_s.append(call.time_s - began_s)
        self._runs[shared:] = [_SampleRun(call, call.time_s, time_s) for call in stack.calls[shared:]]
        for call, began_s, _ in reversed(self._runs):
            if call.long:
                break
            self._weigh(call, call.time_s + weight_s - began_s, weight_s, time_s)

    def seen_since_s(self, call: CallNode) -> float:
        """When the samples' present run in this call began."""
        return next(run.since_s for run in self._runs if run.call is call)

    def entered(self, call: CallNode, address: int) -> None:
        for armed in [armed for armed in self._armed if armed.entry == address and armed in self._open]:
            evidence = self._open[armed]
            if armed is not call:
                evidence.stray_hits += 1
            elif evidence.entries >= ENOUGH_ENTRIES and evidence.probed_s < self.long_s * evidence.entries:
                self.judge(armed, long=False)
            else:
                evidence.entries, evidence.unentered_s = evidence.entries + 1, None

    def is_undecided(self, now_s: float) -> bool:
        return bool(self._open) and now_s - self._undecided_s < UNDECIDED_FOR_S

    def take_sampled_visits_s(self, call: CallNode) -> list[float]:
        """The runs of samples that showed it to be long, where no probe could."""
        return self._sampled_visits_s.pop(call, [])

    def wanted(self) -> list[CallNode]:
        """Calls to probe, best first. A long call settles all its callers, so the deepest go first."""
        if not self._open:
            return []
        depth = {run.call: index for index, run in enumerate(self._runs)}
        recent = [
            call
            for call, evidence in self._open.items()
            if self._probeable(call, evidence) and self._sampled_s - evidence.seen_s < UNDECIDED_FOR_S
        ]
        surely_long = {run.call for run in self._runs if run.call.time_s - run.began_s > self._surely_long_s}
        # An armed call keeps its probe, or in a cycle of calls none would be watched for a whole visit.
        return sorted(
            recent, key=lambda call: (call not in surely_long, call not in self._armed, -depth.get(call, -1))
        )

    def note_armed(self, calls: Collection[CallNode]) -> None:
        for call in calls:
            if call not in self._armed and call in self._open:
                self._open[call].unentered_s = 0.0
        self._armed = set(calls)

    def judge(self, call: CallNode, *, long: bool) -> None:
        for settled in call.lineage() if long else [call]:
            if long and not settled.long and settled.caller:
                self.long_calls.append(settled)
            elif not long and settled.long:
                self.long_calls.remove(settled)
            settled.long = long
            self._open.pop(settled, None)
        if not long:  # A later phase may call it with more to do.
            self._retry_at_s[call] = 2 * call.time_s + UNDECIDED_FOR_S

    def _probeable(self, call: CallNode, evidence: _VisitEvidence) -> bool:
        return self._can_probe and call.entry != 0 and evidence.stray_hits < MAX_STRAY_HITS

    def _weigh(self, call: CallNode, run_s: float, weight_s: float, time_s: float) -> None:
        evidence = self._open.get(call)
        if evidence is None:
            if run_s <= self.long_s or call.name == WAIT or call.time_s < self._retry_at_s.get(call, 0):
                return
            evidence = self._open[call] = _VisitEvidence()
            call.may_be_long = True
        evidence.seen_s, self._undecided_s = self._sampled_s, time_s
        if self._probeable(call, evidence):
            if call not in self._armed:
                return
            if evidence.unentered_s is None:
                evidence.probed_s += weight_s
            else:
                evidence.unentered_s += weight_s
            are_long = evidence.probed_s > max(ENOUGH_PROBED * self.long_s, self.long_s * evidence.entries)
            if are_long or (evidence.unentered_s or 0) > self._surely_long_s:
                self.judge(call, long=True)
        elif run_s > max(ENDLESS_RUN_S, 2 * self.long_s):
            self.judge(call, long=True)
        elif len(runs_s := evidence.runs_s) >= ENOUGH_EQUAL_RUNS:
            # Short visits give runs of geometric length, of which many are brief and few alike.
            brief = sum(length_s <= SURELY_LONG_FACTOR * self.long_s for length_s in runs_s)
            is_long = brief <= len(runs_s) / 5
            if len(runs_s) >= ENOUGH_RUNS or (is_long and variation(runs_s) < EQUAL_RUNS_VARIATION):
                if is_long:
                    self._sampled_visits_s[call] = list(runs_s)
                self.judge(call, long=is_long)
