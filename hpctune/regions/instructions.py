"""Turns the readings of an instruction counter into work: the instructions retired outside waits."""

from hpctune.sampling.sampler import CounterReading

MAX_WAIT_SHARE = 0.25  # of a region; a spin retires instructions at a rate of its own, which is not known
NEGLIGIBLE_WAIT_SHARE = 0.02
MIN_COUNTED_SHARE = 0.2  # of the time between two readings, where the kernel shares the counter out


class InstructionCounter:
    def __init__(self) -> None:
        self._last: CounterReading | None = None
        self._sampled_s = self._waited_s = 0.0  # since that reading

    def add_sample(self, weight_s: float, is_waiting: bool) -> None:
        self._sampled_s += weight_s
        if is_waiting:
            self._waited_s += weight_s

    def work(self, reading: CounterReading, usual_wait_share: float) -> float | None:
        """Since the reading before; None where that cannot be told."""
        last, self._last = self._last, reading
        wait_share = self._waited_s / self._sampled_s if self._sampled_s else usual_wait_share
        self._sampled_s = self._waited_s = 0.0
        if last is None:
            return None
        events, enabled_s, running_s = (now - before for now, before in zip(reading, last, strict=True))
        if events < 0 or running_s <= 0 or running_s < MIN_COUNTED_SHARE * enabled_s:
            return None
        if wait_share > 2 * MAX_WAIT_SHARE:
            return None
        # Only this stretch is scaled: the share of it that was counted says nothing of earlier ones.
        return events * enabled_s / running_s * (1 - wait_share)
