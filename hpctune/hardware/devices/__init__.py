"""Clocks that no file sets: NVIDIA's GPUs, and AMD's processors through HSMP.

Only root can move them, and their calls may hang. Each kind is a module with `find`, `move` and `reset`.
"""

import errno
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from hpctune.config.site import Site
from hpctune.hardware import files
from hpctune.hardware.devices import hsmp, nvidia
from hpctune.hardware.roots import Roots
from hpctune.store.journal import DeviceClock

Result = TypeVar("Result")
CALL_LIMIT_S = 3.0


def within(limit_s: float, call: Callable[[], Result]) -> Result:
    """Raises TimeoutError, which is an OSError, and leaves the call to a thread that nobody waits for."""
    outcome: list[tuple[Result] | OSError] = []

    def run() -> None:
        try:
            outcome.append((call(),))
        except OSError as error:
            outcome.append(error)
        except Exception as error:  # A binding that is newer than its driver raises kinds of its own.
            outcome.append(OSError(errno.EIO, str(error)))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(limit_s)
    if not outcome:
        raise TimeoutError(errno.ETIMEDOUT, "the driver does not answer")
    if isinstance(outcome[0], OSError):
        raise outcome[0]
    return outcome[0][0]


def find(
    roots: Roots, site: Site, axis: str, on_failure: Callable[[str], None] = lambda reason: None
) -> list[DeviceClock]:
    """Their steps end with the node's own value, and respect the site's floor."""
    try:
        found = within(
            CALL_LIMIT_S, lambda: nvidia.find(roots, site) if axis == "gpu" else hsmp.find(roots, site, axis)
        )
    except OSError as error:
        if axis == "gpu":
            from hpctune.hardware.meters.nvml import why_unavailable  # The setter needs no meters.

            on_failure(f"the GPUs' clocks cannot be set: {why_unavailable(error)}.")
        else:
            fix = "turn HSMP on in the firmware's set-up"
            on_failure(f"the {axis} clock cannot be set through HSMP ({files.reason(error)}): {fix}.")
        return []
    return [clock for clock in found if len(clock.steps_mhz) > 1]


def move(clock: DeviceClock, step: int) -> None:
    """The last step stands for the node's own state."""
    kind = nvidia if clock.axis == "gpu" else hsmp
    if step == len(clock.steps_mhz) - 1:
        kind.reset(clock)
    else:
        kind.move(clock, step)


def reset_all(clocks: list[DeviceClock]) -> dict[DeviceClock, str]:
    """Returns the failures. One that hangs does not keep the others locked."""
    failures: dict[DeviceClock, str] = {}
    for clock in clocks:
        try:
            within(CALL_LIMIT_S if not failures else 1.0, partial(move, clock, len(clock.steps_mhz) - 1))
        except OSError as error:
            failures[clock] = f"cannot reset the {clock.axis} clock of {clock.name}: {files.reason(error)}"
    return failures
