"""The terminal that reports are printed to."""

import sys
from typing import IO, TYPE_CHECKING, Any

import msgspec

from hpctune.model.text import plain

if TYPE_CHECKING:
    from rich.console import Console

FILE_WIDTH = 80
MAX_WIDTH = 120


def make_console(file: IO[str] | None = None, stderr: bool = False) -> "Console":
    """A console that reads no markup or emoji codes in strings: style with `rich.text.Text`.

    Into a file or a pipe it is 80 columns wide, whatever terminal the command was started from.
    """
    from rich.console import Console

    console = Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False)
    if hasattr(console.file, "reconfigure"):
        console.file.reconfigure(errors="replace")  # A batch job's locale may be plain ASCII.
    console.width = min(console.width, MAX_WIDTH) if console.is_terminal else FILE_WIDTH
    return console


def print_json(value: Any) -> None:
    """Print one JSON object. Structs, dataclasses, paths and numpy values pass; NaN becomes null."""
    encoded = msgspec.json.encode(value, enc_hook=_builtin)
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(encoded) + b"\n")
    sys.stdout.flush()


def _builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else plain(value)
