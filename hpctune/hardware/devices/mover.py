"""Moves device clocks from threads of their own, a few times a second at most."""

import errno
import threading
import time
from collections.abc import Sequence

from hpctune.hardware import devices
from hpctune.store.journal import DeviceClock

GAP_S = {"gpu": 0.2, "core": 0.1, "uncore": 0.1}  # Two calls for one device start at least this far apart.


class Mover:
    """Of the requests that come while a device is busy or resting, only the last is carried out."""

    def __init__(self, clocks: Sequence[DeviceClock]) -> None:
        self._clocks, self._change = clocks, threading.Condition()
        self._wanted: dict[int, int] = {}
        self._calling_since_s: dict[int, float] = {}
        self._threads: set[int] = set()
        self._failures: dict[int, int] = {}
        self._moved: set[int] = set()

    def request(self, device: int, step: int) -> None:
        with self._change:
            self._wanted[device] = step
            self._moved.add(device)
            if device not in self._threads:
                self._threads.add(device)
                threading.Thread(target=self._serve, args=(device,), daemon=True).start()
            self._change.notify_all()

    def failure(self) -> int:
        """The errno of a call that has failed or hangs, or 0."""
        with self._change:
            oldest_s = min(self._calling_since_s.values(), default=time.monotonic())
            is_late = time.monotonic() - oldest_s > devices.CALL_LIMIT_S
            return errno.ETIMEDOUT if is_late else max(self._failures.values(), default=0)

    def settle(self) -> int:
        """Waits until all that was asked is done. Returns as `failure` does."""
        with self._change:
            is_done = self._change.wait_for(
                lambda: not (self._wanted or self._calling_since_s), devices.CALL_LIMIT_S
            )
        return self.failure() if is_done else errno.ETIMEDOUT

    def reset(self) -> int:
        for device in set(self._moved):
            self.request(device, len(self._clocks[device].steps_mhz) - 1)
        if not (failure := self.settle()):
            self._moved.clear()
        return failure

    def _serve(self, device: int) -> None:
        clock = self._clocks[device]
        while True:
            with self._change:
                self._change.wait_for(lambda: device in self._wanted)
                step, start_s = self._wanted.pop(device), time.monotonic()
                self._calling_since_s[device] = start_s
            try:
                devices.move(clock, step)
                failure = 0
            except OSError as error:
                failure = error.errno or errno.EIO
            with self._change:
                self._failures[device] = failure
                del self._calling_since_s[device]
                self._change.notify_all()
            time.sleep(max(0.0, start_s + GAP_S[clock.axis] - time.monotonic()))
