"""One line for the user about what was missing or went wrong, with the fix."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

NoticeKind = Literal[
    "no-meter",  # the node has none
    "meter",  # one is unreadable, or has gaps
    "no-knobs",  # the node has none
    "no-rights",  # to set them
    "not-tuning",  # for any other reason
    "knobs",  # some are left alone, or misbehave
    "stopped",  # tuning ended before the job did
    "restore",  # a value could not be put back
    "power-cap",  # it cannot be held; the user is told while the job runs
    "suspended",
    "sampling",
    "network",
    "storage",
    "other",
]


class Notice(NamedTuple):
    kind: NoticeKind
    line: str


Notify = Callable[[Notice], None]


def clock_lost(axis: str, cause: str) -> Notice:
    return Notice("knobs", f"the {axis} clock is no longer tuned: {cause}.")


def lost_axis(line: str) -> str | None:
    """The axis that a line of `clock_lost` names. Stored records keep nothing but that line."""
    found = re.match(r"the (\w+) clock is no longer tuned: ", line)
    return found[1] if found else None
