"""Sends the agent a rank's regions and windows, whether they come from probes or from the job's own count."""

import contextlib
import math

from hpctune.model.events import RegionEntered, Window
from hpctune.model.notices import Notice
from hpctune.model.settings import CallPath
from hpctune.protocol import messages
from hpctune.protocol.stderr import say
from hpctune.rank.progress import JobProgress
from hpctune.rank.watched_rank import WatchedRank
from hpctune.regions.rank import RankTracker
from hpctune.regions.tracker import RegionChange
from hpctune.sampling.progress.thread import Counted, Moved

# A job with less than this share of its time in windows is told what would help: at this age, and at its end.
MEASURED_SHARE, ADVICE_S = 0.1, 25.0
SHORTEST_ADVISED_S = 10.0


class WorkSender:
    def __init__(
        self,
        watched: WatchedRank,
        rank: RankTracker,
        progress: JobProgress,
        channel: messages.Channel[messages.FromAgent],
        now_s: float,
    ) -> None:
        options, self._number = watched.options, watched.placement.rank
        self._rank, self._progress, self._channel = rank, progress, channel
        self.moved_s = self._started_s = now_s
        self._measured_s = 0.0
        self._said: set[str] = set()
        self._needs_work = options.policy not in ("monitor", "static") or bool(options.progress)
        self._advice_due_s = now_s + ADVICE_S if self._needs_work else math.inf

    def send(self, now_s: float) -> None:
        self._send_counted(now_s, is_last=False)
        self._send_tracked()
        if now_s >= self._advice_due_s:
            self._advice_due_s = math.inf
            will_be_measured = self._progress.region or self._rank.tracker.is_measured
            if not will_be_measured and (line := self._advice(now_s)):
                self._say(line)

    def finish(self, now_s: float) -> None:
        self._send_counted(now_s, is_last=True)
        self._send_tracked()
        is_worth_advising = self._needs_work and now_s - self._started_s > SHORTEST_ADVISED_S
        if is_worth_advising and (line := self._advice(now_s)):
            self._notice(line)

    def _advice(self, now_s: float) -> str | None:
        is_measured = self._measured_s >= MEASURED_SHARE * (now_s - self._started_s)
        return None if is_measured else self._progress.advice()

    def _say(self, line: str) -> None:
        """At once, so that the user need not wait for the job's end to put it right."""
        if self._number == 0:
            say(line)
            self._said.add(line)

    def _notice(self, line: str) -> None:
        self._channel.queue(messages.Noticed(Notice("sampling", line), was_said=line in self._said))

    def _send_counted(self, now_s: float, is_last: bool) -> None:
        tracker = self._rank.tracker
        for event in self._progress.take_events():
            if isinstance(event, Counted):
                self._send(
                    Window(self._number, event.region, event.unit, *event.stretch, self._rank.wait_share)
                )
            elif not isinstance(event, Moved):
                if not is_last:
                    self._say(event.line)
                self._notice(event.line)
            elif event.region:
                tracker.pause(now_s)
                tracker.take_events()  # They are of the time that the count now covers.
                self._enter(event.time_s, event.region)
            elif not is_last:
                tracker.resume(now_s)
                self._enter(event.time_s, None)

    def _send_tracked(self) -> None:
        events = self._rank.tracker.take_events()
        for index, event in enumerate(events):
            if not isinstance(event, RegionChange):
                self._send(Window(self._number, event.region.path, *event[1:]))
            # The instant between one region's return and the next one's entry is not worth a setting.
            elif event.region or not any(isinstance(later, RegionChange) for later in events[index + 1 :]):
                self._enter(event.time_s, event.region.path if event.region else None)
        if events:
            with contextlib.suppress(OSError):  # The watcher's own flush reports it.
                self._channel.flush()

    def _send(self, window: Window) -> None:
        self._measured_s += window.end_s - window.start_s
        self._channel.queue(window)

    def _enter(self, time_s: float, region: CallPath | None) -> None:
        self.moved_s = max(self.moved_s, time_s)
        self._channel.queue(RegionEntered(self._number, self.moved_s, region))
