"""Turns every way of running out of memory under `ulimit -v` or `ulimit -d` into one line.

Compiled libraries abort or crash when an allocation fails, which no handler in the process can catch.
So under a limit the command runs in a child, and the parent reports its end.
"""

import errno
import os
import re
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

OUT_OF_MEMORY = 251  # the child's status, which no command gives
CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)
NEAR_BYTES = 256 << 20  # No library that hpctune loads, and no thread, maps as much at once.
_LIMITS = {"-v": (resource.RLIMIT_AS, "VmPeak"), "-d": (resource.RLIMIT_DATA, "VmData")}
# By default these libraries reserve gigabytes of addresses, for threads and arenas that they hardly use.
_LOW_MEMORY_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "ARROW_IO_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}


def guarded(command: Callable[[], int], *, may_fork: bool) -> int:
    """Runs the command and gives its status. One that starts users' programs must not be forked."""
    limits = {flag: resource.getrlimit(kind)[0] for flag, (kind, _) in _LIMITS.items()}
    limits = {flag: size for flag, size in limits.items() if size != resource.RLIM_INFINITY}
    status = _in_child(command, limits) if limits and may_fork else _caught(command, limits)
    if status != OUT_OF_MEMORY:
        return status
    if limits:
        flag = min(limits, key=limits.__getitem__)
        line = f"out of memory under the limit of {limits[flag] >> 20:,} MiB: raise it with `ulimit {flag}`"
    else:
        line = "out of memory: give less input at once"
    print(f"hpctune: {line}, or run this in a job with more memory.", file=sys.stderr)
    return 2


def _caught(command: Callable[[], int], limits: dict[str, int]) -> int:
    try:
        return command()
    except MemoryError:
        return OUT_OF_MEMORY
    except Exception as error:
        # A library that cannot be mapped, or a thread that cannot start, raises an error of any kind.
        if getattr(error, "errno", None) == errno.ENOMEM or _is_near(limits):
            return OUT_OF_MEMORY
        raise


def _is_near(limits: dict[str, int]) -> bool:
    try:
        with open("/proc/self/status") as file:
            used_kib = dict(re.findall(r"(Vm\w+):\s*(\d+)", file.read()))
    except MemoryError:
        return True
    return any(1024 * int(used_kib[_LIMITS[flag][1]]) > size - NEAR_BYTES for flag, size in limits.items())


def _in_child(command: Callable[[], int], limits: dict[str, int]) -> int:
    import tempfile  # Most commands run with no limit, and need not pay for the import.

    # What libraries write to descriptor 2 is held back, and shown unless memory ran out.
    with tempfile.TemporaryFile() as messages:
        finished, say_finished = os.pipe()
        if (child := os.fork()) == 0:
            _be_child(command, limits, messages.fileno(), say_finished)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the child too.
        for passed_on in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(passed_on, lambda number, _: os.kill(child, number))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.write(say_finished, b"no")
        # OpenBLAS and the dynamic loader call exit() themselves when they get no memory.
        if -status in CRASHES or (status > 0 and os.read(finished, 2) == b"no"):
            return OUT_OF_MEMORY
        if status != OUT_OF_MEMORY:
            messages.seek(0)
            sys.stderr.buffer.write(messages.read())
    return status if status >= 0 else 128 - status


def _be_child(command: Callable[[], int], limits: dict[str, int], messages: int, say_finished: int) -> None:
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    os.dup2(messages, 2)
    os.environ.update(_LOW_MEMORY_VARIABLES | os.environ)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    status = 1
    try:
        try:
            status = _caught(command, limits)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        with suppress(OSError):
            sys.stdout.flush()
        os.write(say_finished, b"ok")
    except MemoryError:
        status = OUT_OF_MEMORY
    finally:
        os._exit(status)
