"""Notices a knob that takes writes but does nothing, or that something else sets back."""

from collections.abc import Callable, Sequence

from hpctune.hardware.knobs.knob import Knob

KNOBS_PER_LOOK = 4
STRIKES = 5  # one reading may be from before the last write
MARGIN = 1.15  # a driver may round a limit up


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
            khz, limit = self._read_khz(knob) or 0, (knob.driver, knob.cap_khz)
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
