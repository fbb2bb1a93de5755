"""The environment and signal state that hpctune was started with, and starting a program in them."""

import binascii
import ctypes
import errno
import itertools
import os
import signal
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from hpctune.protocol.stderr import say

_libc = ctypes.CDLL(None, use_errno=True)


class Origin(NamedTuple):
    environment: list[bytes]
    blocked: set[int]
    ignored: set[int]


def recall(blocked: set[int]) -> Origin:
    """Take what the `hpctune` script saved. `blocked` stands in when Python was started directly."""
    names = itertools.takewhile(os.environ.__contains__, (f"_HPCTUNE_ENVIRON_{n}" for n in itertools.count()))
    saved = binascii.a2b_base64("".join(os.environ.pop(name) for name in names))
    saved_blocked, saved_ignored = (os.environ.pop(f"_HPCTUNE_{key}", None) for key in ("BLOCKED", "IGNORED"))
    if not saved and saved_blocked is None:
        with open("/proc/self/environ", "rb") as file:
            saved = file.read()
    # Python ignores these two for itself. It leaves the others as it found them.
    ignored = {number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN}
    ignored -= {signal.SIGPIPE, signal.SIGXFSZ} - _signals_in(saved_ignored or "0")
    return Origin(
        saved.split(b"\0")[:-1],
        blocked if saved_blocked is None else _signals_in(saved_blocked),
        set(ignored),
    )


def become(command: Sequence[str], origin: Origin, or_else: Sequence[str] = ()) -> NoReturn:
    """Replace this process by the command, as a shell would have started it.

    `or_else` is the line that the user wrote, which may fit the kernel's limit where ours does not.
    """
    # A write of ours that failed has left one of these pending, and it would kill the program.
    _ignore_write_signals()
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        wanted = signal.SIG_IGN if number in origin.ignored else signal.SIG_DFL
        if signal.getsignal(number) != wanted:
            signal.signal(number, wanted)
    signal.pthread_sigmask(signal.SIG_SETMASK, origin.blocked)
    arguments = [os.fsencode(argument) for argument in command]
    # Unlike Python's execvpe, libc's keeps odd variables and runs a script that has no #! line.
    _libc.execvpe(arguments[0], _c_strings(arguments), _c_strings(origin.environment))
    failure = ctypes.get_errno()
    if failure == errno.E2BIG and or_else:
        become(or_else, origin)
    _ignore_write_signals()  # Writing the line must not change the exit status.
    say(f"cannot run {command[0]}: {os.strerror(failure)}. Check its path and permissions.")
    os._exit(127 if failure == errno.ENOENT else 126)


def _ignore_write_signals() -> None:
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_IGN)


def prctl(option: int, value: int) -> None:
    _libc.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _signals_in(hexadecimal_mask: str) -> set[int]:
    mask = int(hexadecimal_mask, 16)
    return {number for number in signal.valid_signals() if mask >> (number - 1) & 1}


def _c_strings(strings: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(strings) + 1))(*strings, None)
