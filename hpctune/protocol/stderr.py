"""The few lines that hpctune writes to stderr beside its work."""

import contextlib
import os
import sys


def say(line: str) -> None:
    """One write, so that ranks do not interleave. A closed or full stderr is not worth the job."""
    if sys.stderr is not None:
        printable = "".join(letter if letter.isprintable() else " " for letter in line)
        with contextlib.suppress(OSError):
            os.write(2, f"hpctune: {printable}\n".encode(errors="replace"))


def describe(error: BaseException) -> str:
    """One line for a fault. HPCTUNE_DEBUG adds the traceback on stderr, for a bug report."""
    from hpctune.model.errors import HpctuneError

    if os.environ.get("HPCTUNE_DEBUG"):
        import traceback

        traceback.print_exception(error)
    text = str(error) if isinstance(error, HpctuneError) else f"{type(error).__name__}: {error}"
    return text.rstrip(".")
