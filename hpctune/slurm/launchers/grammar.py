"""What hpctune must know of a launcher's options to find the program on its line."""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hpctune.model.errors import HpctuneError

LIBRARY = r"\.so(\.\d+)*$"


class UnsafeLineError(HpctuneError):
    """A launch line that cannot be rewritten safely."""

    def __init__(self, launcher: str, reason: str) -> None:
        name = os.path.basename(launcher)
        super().__init__(
            f"cannot wrap the ranks of {name}, since {reason}. "
            f"Put hpctune before the program instead: {name} [OPTIONS] hpctune run -- PROGRAM [ARGS]"
        )


class LauncherOption(NamedTuple):
    name: str  # spelt out, without dashes
    values: tuple[int, ...]  # how many of the next words it takes; several numbers where that is in doubt


class Grammar(NamedTuple):
    read_option: Callable[[str, str], LauncherOption]  # from a word with a dash, and the next word
    refused: Mapping[str, str]  # options that rule out a rewrite, each with its reason
    copies_program_unless: str = ""  # the option without which the launcher runs a copy of the program


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def read_plain_option(word: str, flags: frozenset[str], valued: frozenset[str]) -> LauncherOption:
    """For launchers that take any number of dashes and no abbreviations."""
    name, equals, _ = word.lstrip("-").partition("=")
    if equals or name in flags:
        return LauncherOption(name, (0,))
    return LauncherOption(name, (1,) if name in valued else (0, 1, 2))
