"""Counts a job's work by the lines that it prints. The job's output never passes through here."""

import math
import os
import time
from collections import deque

from hpctune.model.settings import CallPath
from hpctune.sampling.progress.lines import LineCounter
from hpctune.sampling.progress.log_file import LogFile, output_file, standard_output
from hpctune.sampling.progress.thread import Counted, Moved, ProgressThread
from hpctune.sampling.progress.timing import CountReading, StepTimer, Stretch
from hpctune.sampling.threads import process_tree

WHOLE_PROGRAM: CallPath = ("[whole program]",)
UNIT = "step"

_CPU_SHARE, _CPU_CREDIT_S = 0.02, 0.1  # of a core, whatever the pattern and the output
_FEWEST_BYTES, _MOST_BYTES = 1 << 13, 1 << 20  # in one reading
_SLOW_READING_S = 0.002
_MAX_FAILURES = 3
_SILENCE_S, _SILENT_PERIODS = 10.0, 5  # With no line for so long, the job is doing something else.
# A burst's last line may be a whole line old, so a window of bursts needs this many to be right within 4%.
_LINES_PER_BURST_WINDOW = 25
_BURST_GAP_S = 0.1
_BURST_PIECE_S, _MAX_BURST_PIECES = 0.005, 8  # A launcher passes a burst on in pieces.
_SLOW_BURSTS_S = 1.0
_REDIRECTION_S = 1.0  # A script may take this long to start the program whose output it redirects.


class PrintedProgress(ProgressThread):
    def __init__(
        self,
        pattern: str,
        path: str | None,
        pid: int,
        old_bytes: int | None,
        wake_fd: int,
        window_scale: float,
    ) -> None:
        """Without a `path`, it reads the output of the process `pid`."""
        super().__init__(wake_fd, window_scale)
        self.counter = LineCounter(pattern)
        self.is_delayed = False  # Its lines come in bursts that are far apart.
        self.file: LogFile | None = None
        self._path, self._pid, self._old_bytes = path, pid, old_bytes
        self._timer = StepTimer(self._window_s(self._started_s))
        self._most_bytes = _MOST_BYTES
        self._failures = 0
        self._were_bursts: deque[bool] = deque(maxlen=4)
        self._matched_s = self._empty_s = self._paid_until_s = self._started_s
        self._held: Stretch | None = None
        self._lines_at_window = 0

    @property
    def totals(self) -> dict[str, float]:
        """Empty unless it has seen the output from the job's first line to its latest."""
        return {} if self._failures or self._old_bytes is None else {UNIT: self.counter.work}

    def why_nothing(self) -> str | None:
        """What to tell the user if no work has been counted. None if that was said already."""
        if self.file is None or self._failures >= _MAX_FAILURES:
            return None
        if not self.file.is_open:
            return f"--progress has counted nothing so far: there is no readable file {self.file.path}."
        if text := self.counter.not_a_number:
            return (
                f"--progress has counted nothing so far: its group took {text[:40]!r}, which is no number. "
                "Put the first parentheses around the step's number."
            )
        cause = "too few lines" if self.counter.lines else "no line"
        return (
            f"--progress has counted nothing so far: {cause} of {self.file.path} matched. Check the pattern, "
            "name another file with --progress-file, or have the program flush its lines (python -u)."
        )

    def _follow(self) -> None:
        if not (file := self._find_file()):
            return
        self.file = file
        wait_s = 0.0
        while self._failures < _MAX_FAILURES and self._sleep(wait_s):
            cpu_s = time.thread_time()
            self._poll(file)
            now_s, spent_s = time.monotonic(), time.thread_time() - cpu_s
            wait_s = max(self._timer.wait_s(now_s), self._rest_s(now_s, spent_s))
        if self._failures < _MAX_FAILURES:
            self._poll(file)  # The job's last lines belong to its total.

    def _find_file(self) -> LogFile | None:
        path = self._path or output_file(self._pid)
        while not path and time.monotonic() < self._started_s + _REDIRECTION_S and self._sleep(0.2):
            path = next(filter(None, map(standard_output, process_tree(self._pid))), None)
        if path is None:
            self._notify(
                "--progress cannot read the job's output, which is not a file. Send the output to a file, "
                "or name the file that it ends up in with --progress-file."
            )
        elif os.path.exists(path) and not os.path.isfile(path):
            self._notify(f"--progress-file must name an ordinary file, and {path} is not one.")
        else:
            return LogFile(path, self._old_bytes)
        return None

    def _rest_s(self, now_s: float, spent_s: float) -> float:
        """How long to sleep so as to keep within the share of a core."""
        self._paid_until_s = max(self._paid_until_s, now_s) + spent_s / _CPU_SHARE
        owed_s = self._paid_until_s - now_s
        return owed_s - _CPU_CREDIT_S / _CPU_SHARE / 2 if owed_s > _CPU_CREDIT_S / _CPU_SHARE else 0.0

    def _poll(self, file: LogFile) -> None:
        began_s, lines = time.monotonic(), self.counter.lines
        data, has_skipped = file.read(self._most_bytes)
        ended_s = time.monotonic()
        if data:
            self._feed(data, has_skipped)
        if self.counter.lines > lines:
            if self.counter.lines > lines + 1 and self._empty_s - self._matched_s > _BURST_GAP_S:
                self._read_rest_of_burst(file)
            self._matched_s = ended_s
        else:
            self._empty_s = ended_s
        silence_s = max(_SILENCE_S, _SILENT_PERIODS * self._timer.period_s)
        if stretch := self._timer.add(CountReading(self.counter.reading, began_s, ended_s)):
            self._were_bursts.append(self.counter.lines > lines + 1)
            self._publish(stretch)
            self._end_window(self._timer, ended_s)
        elif self._region and ended_s - self._matched_s > silence_s:
            self._restart()
            self._move(ended_s, None)

    def _read_rest_of_burst(self, file: LogFile) -> None:
        for _ in range(_MAX_BURST_PIECES):
            time.sleep(_BURST_PIECE_S)
            data, has_skipped = file.read(self._most_bytes)
            if not data:
                return
            self._feed(data, has_skipped)

    def _feed(self, data: bytes, has_skipped: bool) -> None:
        cpu_s = time.thread_time()
        try:
            self.counter.feed(data, has_skipped)
        except TimeoutError:
            if self.counter.has_totals and len(data) > 2 * _FEWEST_BYTES:
                self._most_bytes = _FEWEST_BYTES
                self._restart()
            else:
                self._fail("its pattern takes too long to match. Use a simpler one, such as 'step (\\d+)'.")
            return
        if self.counter.has_totals:  # Only the latest total matters, so most of a flood can be passed over.
            affordable = len(data) * _SLOW_READING_S / max(time.thread_time() - cpu_s, 1e-6)
            if len(data) >= _FEWEST_BYTES:
                self._most_bytes = math.floor(min(max(affordable, _FEWEST_BYTES), _MOST_BYTES))
        elif has_skipped:
            self._fail("the job prints too much to count its lines. Put the step's number in a group.")

    def _fail(self, cause: str) -> None:
        self._failures += 1
        self._restart()
        if self._failures == _MAX_FAILURES:
            self._notify(f"--progress has stopped counting: {cause}")

    def _restart(self) -> None:
        self._timer.restart()
        self._held = None

    def _publish(self, stretch: Stretch) -> None:
        if held := self._held:
            stretch = Stretch(held.start_s, stretch.end_s, held.work + stretch.work)
        are_bursts = any(self._were_bursts)
        if are_bursts and self.counter.lines - self._lines_at_window < _LINES_PER_BURST_WINDOW:
            self._held = stretch
            return
        self._held, self._lines_at_window = None, self.counter.lines
        self.is_delayed = are_bursts and self._timer.period_s > _SLOW_BURSTS_S
        window = Counted(WHOLE_PROGRAM, UNIT, stretch)
        if self._region:
            self._events.append(window)
        else:  # The watcher judges this source by its first window, so both must reach it together.
            self._region = WHOLE_PROGRAM
            self._tell_at_once(Moved(stretch.start_s, WHOLE_PROGRAM), window)
