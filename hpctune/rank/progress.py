"""Chooses between the counts that a job keeps by itself: the lines that it prints, and its Python loop's."""

import math
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from hpctune.model.settings import CallPath
from hpctune.rank.watched_rank import WatchedRank
from hpctune.regions.rank import RankTracker
from hpctune.sampling.progress.advice import advice_for
from hpctune.sampling.progress.log_file import output_file, standard_output
from hpctune.sampling.progress.loop_choice import SampleFacts
from hpctune.sampling.progress.loops import LoopProgress, PythonThread
from hpctune.sampling.progress.thread import Counted, Moved, ProgressEvent
from hpctune.sampling.sampler import SamplingNotice

if TYPE_CHECKING:
    from hpctune.sampling.progress.printed import PrintedProgress

_NODES_AT_FULL_PACE = 4  # With more of them reading one file, each reads less often.
_LAST_LINES_S = 0.6
_GPU_SHARE, _POLLING_SHARE, _ALONE_SHARE = 0.1, 0.1, 0.8  # of the latest samples


class JobProgress:
    """Printed lines come first, as the user asked for them. Until they count, a Python loop stands in."""

    def __init__(self, rank: WatchedRank, window_scale: float) -> None:
        self.wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.region: CallPath | None = None  # the one that a count covers just now
        self.regions: set[CallPath] = set()
        self._rank, self._window_scale = rank, window_scale
        self._loops: LoopProgress | None = None
        self._printed: PrintedProgress | None = None
        self._uses_printed = False
        self._output = standard_output(rank.pid)  # An ended job shows it no longer.
        if pattern := rank.options.progress:
            from hpctune.sampling.progress import printed  # Other jobs are spared its library's import.

            nodes = rank.placement.node_count or 1
            scale = window_scale * math.sqrt(max(1.0, nodes / _NODES_AT_FULL_PACE))
            path = rank.options.progress_file
            self._printed = printed.PrintedProgress(
                pattern, path, rank.pid, rank.old_output_bytes, self.wake_fd, scale
            )
            self._printed.start()

    @property
    def loop_region(self) -> CallPath | None:
        return None if self._uses_printed else self.region

    @property
    def totals(self) -> dict[str, float]:
        """The work since the start, by its unit."""
        follower = self._printed if self._uses_printed else self._loops
        return follower.totals if follower else {}

    @property
    def loop_units(self) -> list[str]:
        """The units of `totals` that a Python loop counts."""
        return [] if self._uses_printed else list(self.totals)

    def follow_loops(self, thread: PythonThread, rank: RankTracker, has_marks: bool) -> None:
        if self._uses_printed:
            return
        facts = SampleFacts(
            is_measured=rank.tracker.is_measured,
            has_marks=has_marks,
            uses_gpu=rank.recent_share("waits for gpu") > _GPU_SHARE,
            polls=rank.recent_share("polls") > _POLLING_SHARE,
            works_alone=rank.recent_share("works") > _ALONE_SHARE,
        )
        if self._loops is None:
            self._loops = LoopProgress(thread, self.wake_fd, self._window_scale)
            self._loops.start()
        self._loops.thread, self._loops.facts = thread, facts

    def stop_following_loops(self) -> None:
        if self._loops:
            self._loops.stop()

    def take_events(self) -> list[ProgressEvent]:
        with suppress(BlockingIOError):
            os.eventfd_read(self.wake_fd)
        events = self._printed_events()
        if self._loops and not self._uses_printed:
            events += self._loops.take_events()
        for event in events:
            if isinstance(event, Moved):
                self.region = event.region
                self.regions.update(filter(None, [event.region]))
        return events

    def advice(self) -> str | None:
        """For a job of which no work has been counted."""
        if self._printed:
            return self._printed.why_nothing()
        self._output = self._output or output_file(self._rank.pid)
        return advice_for(self._output)

    def close(self) -> None:
        self.stop_following_loops()
        if self._printed:
            self._printed.stop()
            if self._uses_printed:
                self._printed.join(_LAST_LINES_S)

    def _printed_events(self) -> list[ProgressEvent]:
        if self._printed is None:
            return []
        events = self._printed.take_events()
        if self._uses_printed:
            return events
        notices: list[ProgressEvent] = [event for event in events if isinstance(event, SamplingNotice)]
        if not any(isinstance(event, Counted) for event in events):
            return notices
        if self._printed.is_delayed and self.region:  # The loop's counter gives the same, and sooner.
            self._printed.stop()
            self._printed = None
            return notices
        self._uses_printed = True
        self.stop_following_loops()
        if self._printed.is_delayed:
            line = (
                "the job's lines arrive in bursts, so it is tuned slowly. Have the program flush each line, "
                "as `python -u` and `stdbuf -oL` do."
            )
            events.append(SamplingNotice(time.monotonic(), "progress", line))
        return events
