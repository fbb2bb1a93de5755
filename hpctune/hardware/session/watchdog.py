"""Notices a knob that takes writes but does nothing, or that something else sets back."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from hpctune.hardware.knobs.knob import Knob

KNOBS_PER_LOOK = 4
STRIKES = 5  # One reading may be from before the last write.
MARGIN = 1.15  # A driver may round a limit up.


class Watchdog:
    """Looks at a few lowered knobs each time, and keeps to those that read too high.

    Where readings are `exact`, a limit that has once read back must do so again. A good reading then clears
    only part of the record, since each write of ours hides a daemon's until its next turn.
    """

    def __init__(self, knobs: Sequence[Knob], read_khz: Callable[[Knob], int | None], *, exact: bool) -> None:
        self._queue = list(knobs)
        self._read_khz, self._exact = read_khz, exact
        self._strikes: dict[Knob, float] = {}
        self._obeyed_khz: set[tuple[str, int]] = set()

    @property
    def is_suspicious(self) -> bool:
        return bool(self._strikes)

    def look(self) -> str | None:
        """Once, when a knob has read too high for long enough: its name, its limit and the reading."""
        lowered = [knob for knob in self._queue if knob.cap_khz < knob.own_max_khz]
        for knob in lowered[:KNOBS_PER_LOOK]:
            limit = knob.driver, knob.cap_khz
            khz = self._read_khz(knob) or 0
            if knob.cap_khz != limit[1]:  # It was moved meanwhile, so the reading proves nothing.
                continue
            if self._exact and khz == knob.cap_khz:
                self._obeyed_khz.add(limit)
            strikes = self._strikes.pop(knob, 0.0)
            if khz > knob.cap_khz * (1 if limit in self._obeyed_khz else MARGIN):
                self._strikes[knob] = strikes + 1
            elif self._exact and strikes > 0.25:
                self._strikes[knob] = strikes - 0.25
            else:
                self._queue.remove(knob)
                self._queue.append(knob)
            if self._strikes.get(knob, 0) >= STRIKES:
                self._queue.clear()
                name = f"{knob.name} ({knob.driver})"
                return f"{name} was limited to {knob.cap_khz // 1000} MHz but reads {khz // 1000}"
        return None


class BackgroundWatchdog:
    """Watches the delivered frequency from a thread, so that a slow read never delays a switch.

    On x86 before Linux 5.19, reading a stale `scaling_cur_freq` sleeps for about 10 ms.
    """

    def __init__(self, knobs: Sequence[Knob]) -> None:
        self._knobs = knobs
        self._watchdog = Watchdog(knobs, lambda knob: knob.read_speed_khz(), exact=False)
        self._thread: threading.Thread | None = None
        self._finding: str | None = None

    def look(self) -> str | None:
        """Gives what the last look found, and starts the next unless that one still runs."""
        if self._thread and self._thread.is_alive():
            return None
        finding, self._finding = self._finding, None
        if any(knob.cap_khz < knob.own_max_khz for knob in self._knobs):
            self._thread = threading.Thread(target=self._look, daemon=True)
            with suppress(RuntimeError):  # The job has used up its limit of threads.
                self._thread.start()
        return finding

    def _look(self) -> None:
        with suppress(OSError):
            self._finding = self._watchdog.look()
