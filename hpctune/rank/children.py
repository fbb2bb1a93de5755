"""Forking helpers that hold none of the job's descriptors and never return into the caller."""

import os
import select
from collections.abc import Callable, Iterable

from hpctune.protocol.stderr import describe, say


def close_others(keep: Iterable[int]) -> None:
    """Whoever reads the job's pipes waits for their last holder, so hold only stderr and `keep`."""
    kept = {2, *keep}
    nothing = os.open(os.devnull, os.O_RDWR)
    for standard in {0, 1} - kept:
        os.dup2(nothing, standard)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in kept:
            os.closerange(descriptor, descriptor + 1)


def wait_readable(descriptors: Iterable[int], timeout_s: float) -> bool:
    """By poll(), since the job may have taken all the descriptors that select() can use."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(1000 * timeout_s))


def let_go_of_stderr() -> None:
    """For a helper that may outlive its wrapper."""
    os.dup2(1, 2)


def fork_helper(name: str, body: Callable[[], None], keep: Iterable[int]) -> int:
    """Run `body` in a child that shows as `name` in ps. Returns its process id."""
    pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        close_others(keep)
        with open("/proc/self/comm", "w") as file:
            file.write(name)
        body()
        status = 0
    except BaseException as error:
        say(f"{name} stopped ({describe(error)}). The job goes on untuned.")
    finally:
        os._exit(status)
