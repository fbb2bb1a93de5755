"""The call tree, and the published rule that picks its regions (runtime situations, RTSs)."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hpctune.model.settings import CallPath
from hpctune.regions.stacks import CUT_OFF, WAIT, GpuCall, simplify
from hpctune.sampling.sampler import Frame

LONG_VISIT_S = 0.1
MAX_CALLS = 20_000  # past this, new callees count as their caller's own time
MAX_CACHED_STACKS = 4096


@dataclass(eq=False, slots=True)
class CallNode:
    """A function as reached by one path. Times are those of the rank's leading thread."""

    name: str
    caller: "CallNode | None" = None
    callees: dict[str, "CallNode"] = field(default_factory=dict)
    samples: int = 0  # callees included
    last_sample: int = 0  # its number among all of the tree's
    time_s: float = 0.0  # callees included
    wait_s: float = 0.0  # likewise
    polling_s: float = 0.0  # in its own MPI_Test calls and the like
    gpu_s: float = 0.0  # in a GPU's runtime, callees included. That is work, though not the CPU's
    gpu_polling_s: float = 0.0  # of that
    gpu_call: GpuCall = ""  # if it is itself a sync or a launch
    long: bool | None = None  # whether a visit lasts over 100 ms; None until that is known
    may_be_long: bool = False  # seen in unbroken samples for 100 ms, which many short visits also give
    entry: int = 0  # where to count its visits; 0 where that cannot be done
    return_address: int = 0  # of one of its recent calls
    recursive: bool = False
    has_other_callers: bool = False  # its function is also entered often by other paths
    outlined: bool = False  # counts as its caller's own code

    @property
    def path(self) -> CallPath:
        return tuple(reversed([call.name for call in self.lineage() if call.caller]))

    @property
    def working_s(self) -> float:
        return self.time_s - self.wait_s

    @property
    def is_wait(self) -> bool:
        """A runtime's own frames, or a loop that mostly polls."""
        is_runtime = self.name == WAIT or bool(self.gpu_call)
        return is_runtime or self.polling_s > 0.5 * self.time_s or self.wait_s > 0.98 * self.time_s

    def lineage(self) -> Iterator["CallNode"]:
        """Itself, then its callers outwards."""
        call: CallNode | None = self
        while call is not None:
            yield call
            call = call.caller

    def subtree(self) -> Iterator["CallNode"]:
        """Itself and all the calls below it."""
        pending = [self]
        while pending:
            call = pending.pop()
            pending.extend(call.callees.values())
            yield call

    def is_region(self) -> bool:
        """A long call whose short callees and own code take more time than its long callees.

        A callee that may yet prove long counts as long, so that its caller is not taken meanwhile.
        """
        if not self.long or self.is_wait or self.outlined or self.name == CUT_OFF:
            return False
        long_s = self._long_callees_s()
        return self.time_s - long_s > long_s

    def _long_callees_s(self) -> float:
        return sum(
            callee._long_callees_s() if callee.outlined else callee.time_s
            for callee in self.callees.values()
            if (callee.long or (callee.long is None and callee.may_be_long)) and not callee.is_wait
        )


class CallStack(NamedTuple):
    """A sampled stack as a place in the tree."""

    calls: tuple[CallNode, ...]  # outermost first; never empty
    return_addresses: dict[CallNode, int]
    waiting: bool  # for other ranks or threads
    polling: bool
    gpu: GpuCall = ""


class CallTree:
    def __init__(self) -> None:
        self.root = CallNode("")
        self._size = self._samples = 0
        self._newest_named: dict[str, CallNode] = {}
        self.python_functions: dict[str, bool] = {}  # with marks: whether each belongs to a library
        self._cache: dict[tuple[tuple[Frame, ...], bool], CallStack] = {}

    def locate(
        self,
        frames: tuple[Frame, ...],
        complete: bool,
        opener: CallNode | None = None,
        *,
        addressed: bool = True,
    ) -> CallStack:
        """`opener` is where the leading thread is: the best guess at whom an OpenMP worker serves.

        Only an `addressed` stack, which is one of the leading process, tells where its functions begin.
        """
        # A forked process has the leader's very frames, so its stacks must be cached apart.
        key = frames, addressed
        if known := self._cache.get(key):
            return known
        stack, is_final = self._insert(frames, complete, opener, addressed)
        if is_final:
            if len(self._cache) >= MAX_CACHED_STACKS:
                self._cache.clear()
            self._cache[key] = stack
        return stack

    def home_of(self, call: CallNode) -> CallNode:
        """A function with a huge frame shows its callers at its entry, but never in a sample."""
        cut_off = self.root.callees.get(CUT_OFF)
        return cut_off.callees.get(call.name, call) if cut_off and not call.time_s else call

    def add_time(self, stack: CallStack, time_s: float) -> None:
        self._samples += 1
        for call in stack.calls:
            call.time_s += time_s
            call.samples += 1
            call.last_sample = self._samples
            if stack.gpu:
                call.gpu_s += time_s
            if stack.gpu == "poll":
                call.gpu_polling_s += time_s
            if stack.waiting:
                call.wait_s += time_s
        if stack.waiting and stack.polling and len(stack.calls) > 1:
            stack.calls[-2].polling_s += time_s

    def forget_addresses(self) -> None:
        """After an exec, or when another process takes the lead."""
        self._cache.clear()
        for call in self.root.subtree():
            call.entry = 0

    def _insert(
        self, raw: tuple[Frame, ...], complete: bool, opener: CallNode | None, addressed: bool
    ) -> tuple[CallStack, bool]:
        """Also says whether the same frames will always mean the same place."""
        calls = simplify(raw, complete)
        call, grafted = self.root, calls.worker or not complete
        if grafted or not calls.frames:
            call = self._graft_point(calls.frames[0].name if calls.frames else "", calls.worker, opener)
        return_addresses = {}
        for frame in calls.frames:
            if frame.name not in call.callees and self._size >= MAX_CALLS and call is not self.root:
                break
            call = self._callee(call, frame.name)
            if frame.kind in ("python", "mark") and self.python_functions.get(frame.name, True):
                self.python_functions[frame.name] = frame.is_library
            if frame.name in calls.outlined:
                call.outlined = True
            if frame.name in calls.recursive:
                call.recursive = True
            if addressed:
                call.entry = 0 if call.recursive or call.has_other_callers else frame.entry
                call.return_address = frame.return_address
            return_addresses[call] = frame.return_address
        lineage = tuple(call.lineage())[-2::-1]
        if calls.gpu in ("sync", "launch") and call.name == WAIT and call.caller:
            call.caller.gpu_call = calls.gpu
        is_waiting = call.name == WAIT and not calls.gpu
        return CallStack(lineage, return_addresses, is_waiting, calls.polling, calls.gpu), not grafted

    def _graft_point(self, outermost: str, worker: bool, opener: CallNode | None) -> CallNode:
        known = self._newest_named.get(outermost)
        if worker and opener is not None:
            for call in opener.lineage():
                if call.outlined and call.caller and outermost in (call.name, WAIT):
                    return call.caller
            if known is None or outermost == WAIT:
                return opener.caller if opener.name == WAIT and opener.caller else opener
        if known is not None and known.caller and outermost != WAIT:
            return known.caller
        return self._callee(self.root, CUT_OFF)

    def _callee(self, caller: CallNode, name: str) -> CallNode:
        if name not in caller.callees:
            caller.callees[name] = self._newest_named[name] = CallNode(name, caller)
            self._size += 1
        return caller.callees[name]
