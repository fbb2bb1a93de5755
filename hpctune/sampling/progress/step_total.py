"""Adds up a loop's steps over its pauses and restarts, for the report. The tuning never uses this."""

_UNSEEN_START_S = 1.0  # A loop may have run this long before it was first looked at.


class StepTotal:
    """Steps that fell between a run's last reading and its end are estimated from the usual pace."""

    def __init__(self, step_s: float) -> None:
        self.steps = 0
        self.has_windows = False
        self._step_s = step_s
        self._last: tuple[int, float] | None = None

    def add(self, value: int, now_s: float, moving_since_s: float) -> None:
        if self._last and value >= self._last[0]:
            self.steps += value - self._last[0]
        else:
            expected = (now_s - moving_since_s) / self._step_s
            began_at_zero = 0 <= value <= 1.5 * expected + _UNSEEN_START_S / self._step_s + 1
            self.steps += value if began_at_zero else round(expected)
        self._last = value, now_s

    def end_run(self, now_s: float) -> None:
        """The iterator is gone. It ended halfway since the last reading, on average."""
        if self._last:
            self.steps += round((now_s - self._last[1]) / self._step_s / 2)
        self._last = None
