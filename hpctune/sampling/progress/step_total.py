"""Adds up a loop's steps over its pauses and restarts, for the report. The tuning never uses this."""

_UNSEEN_START_S = 1.0  # A loop may have run this long before it was first looked at.


class StepTotal:
    """Steps that fell between a run's last reading and its end are estimated from the usual pace."""

    def __init__(self, step_s: float) -> None:
        self._steps = self._unseen = 0
        self.has_windows = False
        self._step_s = step_s
        self._last: tuple[int, float] | None = None

    @property
    def steps(self) -> int:
        return self._steps + self._unseen

    def add(self, value: int, now_s: float, moving_since_s: float) -> None:
        unseen, self._unseen = self._unseen, 0
        if self._last and value >= self._last[0]:
            self._steps += value - self._last[0]
        else:
            expected = (now_s - moving_since_s) / self._step_s
            began_at_zero = 0 <= value <= 1.5 * expected + _UNSEEN_START_S / self._step_s + 1
            self._steps += unseen + (value if began_at_zero else round(expected))
        self._last = value, now_s

    def lose_sight(self, now_s: float) -> None:
        """The counter is gone. If it comes back and goes on, its value replaces this estimate."""
        if not self._last:
            return
        value, read_s = self._last
        possible = (now_s - read_s) / self._step_s
        # A negative value is the number of items left. With more left, the loop was broken off.
        has_completed = 0 < -value <= possible + 1
        self._unseen = -value if has_completed else round(possible / 2)

    def end_run(self, now_s: float) -> None:
        """The next reading will be of another run."""
        self.lose_sight(now_s)
        self._steps, self._unseen, self._last = self.steps, 0, None
