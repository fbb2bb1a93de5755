"""Names each half second of a thread after the deepest call that it mostly ran in."""

from collections import Counter

from hpctune.model.activity import ActivityChange
from hpctune.model.settings import CallPath
from hpctune.regions.stacks import CUT_OFF, simplify
from hpctune.sampling.sampler import Sample

SLICE_S = 0.5  # as often as the meters are read
SAMPLES_PER_SLICE = 10  # more would cost the job time, and seldom change a name
MAIN_SHARE = 2 / 3
MAX_LIBRARY_DEPTH = 4
PAUSE_SAMPLES = 8  # A thread that misses this many samples, and two slices, was asleep or blocked.


class ActivityLog:
    def __init__(self) -> None:
        self._changes: list[ActivityChange] = []
        self._current: CallPath | None = None
        self._slice: list[tuple[float, CallPath]] = []
        self._last_s: float | None = None

    def add(self, sample: Sample) -> None:
        last_s = self._last_s
        if last_s is not None and sample.time_s - last_s < SLICE_S / SAMPLES_PER_SLICE:
            return
        self._last_s = sample.time_s
        if last_s is not None and sample.time_s - last_s > max(2 * SLICE_S, PAUSE_SAMPLES * sample.weight_s):
            self._end_slice()
            self._change(last_s + sample.weight_s, ())
        elif self._slice and sample.time_s - self._slice[0][0] >= SLICE_S:
            self._end_slice()
        if path := _path_of(sample):
            self._slice.append((sample.time_s, path))

    def take(self) -> list[ActivityChange]:
        """The changes since this was last asked."""
        self._end_slice()
        changes, self._changes = self._changes, []
        return changes

    def _end_slice(self) -> None:
        if self._slice:
            self._change(self._slice[0][0], _main_call([path for _, path in self._slice]))
            self._slice = []

    def _change(self, time_s: float, path: CallPath) -> None:
        if path != self._current:
            self._changes.append((time_s, path))
            self._current = path


def _path_of(sample: Sample) -> CallPath:
    """The program or script of a sample, and below it the calls that its user would know by name."""
    frames = simplify(sample.frames, sample.complete).frames
    # Comprehensions and lambdas, as in `f.<locals>.<listcomp>`, count as their function.
    if named := [frame for frame in frames if frame.kind != "native" and ".<locals>.<" not in frame.name]:
        own = [frame.name for frame in named if not frame.is_library]
        if len(own) > 1:
            return tuple(own)
        # At a script's top level, or in an installed program, the library that it calls says more.
        return tuple(frame.name for frame in named[: 2 if own else MAX_LIBRARY_DEPTH])
    program = sample.frames[0].module if sample.complete and sample.frames else CUT_OFF
    names = [frame.name for frame in frames if frame.name != "main" and "+0x" not in frame.name]
    return (program or CUT_OFF, *names)


def _main_call(paths: list[CallPath]) -> CallPath:
    """The longest path that most of these begin with, or else the program that most of them are in."""
    counts = Counter(path[:depth] for path in paths for depth in range(1, len(path) + 1))
    shared = [path for path, count in counts.items() if count >= MAIN_SHARE * len(paths)]
    return max(shared, key=len) if shared else counts.most_common(1)[0][0]
