"""Follows the power cap that applies to the job: the lower of the user's and the site's."""

import time
from concurrent.futures import Future

from hpctune.agent.recorder import in_background
from hpctune.config.run_options import RunOptions
from hpctune.hardware.allocation import job_site
from hpctune.hardware.roots import Roots
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice

READ_PERIOD_S = 20.0


class CapSource:
    """The site's file may be on a shared disk that hangs, so only the first reading is waited for."""

    def __init__(self, options: RunOptions, roots: Roots) -> None:
        self._options, self._roots = options, roots
        self.watts = options.power_cap
        self.watts = self._read()
        self._reading: Future[float | None] | None = None
        self._period = time.time() // READ_PERIOD_S

    def refresh(self) -> None:
        """Call it at each beat. All nodes then read at the same instant, which interrupts the job once."""
        if self._reading and self._reading.done():
            self.watts, self._reading = self._reading.result(), None
        period = time.time() // READ_PERIOD_S
        if period != self._period and not self._reading:
            self._period, self._reading = period, in_background(self._read)

    def _read(self) -> float | None:
        try:
            return job_site(self._roots).power_cap_for(self._options.power_cap)
        except (HpctuneError, OSError):  # A mistyped or half-saved file leaves the cap as it was.
            return self.watts

    def not_held(self, has_meter: bool) -> Notice:
        """For a node whose clocks this run does not set."""
        if self._options.policy in ("monitor", "per-step"):
            cause = f"--policy {self._options.policy} changes no clock during a run: use guarded"
        elif has_meter:
            cause = "hpctune cannot set this node's clocks: run `hpctune doctor` there"
        else:
            cause = "hpctune cannot measure this node's power: run `hpctune doctor` there"
        return Notice("power-cap", f"the power cap of {self.watts:g} W cannot be held: {cause}.")
