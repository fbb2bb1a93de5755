"""Checks the pattern of --progress before the job starts."""

import math
import re

import regex

from hpctune.model.errors import HpctuneError

MAX_LENGTH = 1000
MAX_REPEATS = 100_000  # The matcher builds a part for each repeat that is required, and nested ones multiply.


def check_pattern(pattern: str, source: str) -> None:
    repeats = math.prod(max(1, int(count)) for count in re.findall(r"\{(\d+)", pattern[:MAX_LENGTH]))
    try:
        if len(pattern) > MAX_LENGTH or repeats > MAX_REPEATS:
            raise regex.error("it is too large")
        regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        advice = "Give a regular expression, such as 'step (\\d+)'."
        raise HpctuneError(f"{source} cannot be {pattern[:80]!r} ({error}). {advice}") from None
