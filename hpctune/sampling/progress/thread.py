"""A thread that follows one count, and what it tells the watcher.

It has a thread of its own because it must read at exact times, and because a file system may keep it waiting.
"""

import os
import threading
import time
from collections import deque
from typing import NamedTuple

from hpctune.model.plan import beat_s
from hpctune.model.settings import CallPath
from hpctune.sampling.progress.timing import StepTimer, Stretch
from hpctune.sampling.sampler import SamplingNotice

WINDOWS_PER_BEAT = 4  # Windows grow with the beats, so that an old job is read less often.
# They also grow, up to this length, to keep the readings within this share of a core.
CPU_SHARE, LONGEST_WINDOW_S = 0.004, 0.5
_SHORT_SLEEP_S = 0.02


class Moved(NamedTuple):
    time_s: float
    region: CallPath | None  # None when the count has stopped


class Counted(NamedTuple):
    region: CallPath
    unit: str
    stretch: Stretch


ProgressEvent = Moved | Counted | SamplingNotice


class ProgressThread(threading.Thread):
    def __init__(self, wake_fd: int, window_scale: float) -> None:
        """Adds to the eventfd `wake_fd` when it has news that cannot wait for the next beat."""
        super().__init__(daemon=True)
        self._stopped = threading.Event()
        self._events: deque[ProgressEvent] = deque()
        self._wake_fd, self._window_scale = wake_fd, window_scale
        self._region: CallPath | None = None
        self._started_s = time.monotonic()
        self._cpu_s = 0.0
        self._window_costs_s = deque([0.0] * 9, maxlen=9)

    def stop(self) -> None:
        self._stopped.set()

    def take_events(self) -> list[ProgressEvent]:
        return [self._events.popleft() for _ in range(len(self._events))]

    def run(self) -> None:
        try:
            self._follow()
        except Exception as error:  # A traceback would land in the job's output.
            self._notify(f"the job's progress is no longer counted: {type(error).__name__}: {error}.")
        self._move(time.monotonic(), None)

    def _follow(self) -> None:
        """Returns once it is stopped, or there is nothing left to follow."""
        raise NotImplementedError

    def _sleep(self, seconds: float) -> bool:
        """False once it is stopped."""
        if seconds < _SHORT_SLEEP_S:  # Waiting for an event costs twice as much.
            time.sleep(max(seconds, 0.0))
            return not self._stopped.is_set()
        return not self._stopped.wait(seconds)

    def _window_s(self, now_s: float) -> float:
        """Readings cost several times as much on a busy CPU, where they also delay the job."""
        usual_s = self._window_scale * beat_s(now_s - self._started_s) / WINDOWS_PER_BEAT
        cost_s = sorted(self._window_costs_s)[len(self._window_costs_s) // 2]
        return max(usual_s, min(cost_s / CPU_SHARE, LONGEST_WINDOW_S))

    def _end_window(self, timer: StepTimer, now_s: float) -> None:
        cpu_s = time.thread_time()
        self._window_costs_s.append(cpu_s - self._cpu_s)
        self._cpu_s, timer.window_s = cpu_s, self._window_s(now_s)

    def _move(self, time_s: float, region: CallPath | None) -> None:
        if region != self._region:
            self._region = region
            self._tell_at_once(Moved(time_s, region))

    def _notify(self, line: str) -> None:
        self._tell_at_once(SamplingNotice(time.monotonic(), "progress", line))

    def _tell_at_once(self, *events: ProgressEvent) -> None:
        self._events.extend(events)
        os.eventfd_write(self._wake_fd, 1)
