"""Keeps users' text from steering a terminal."""

import re

# Control codes, line separators, marks that reverse the writing direction, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """Users' text on one line, with each control character spelled out as its escape."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def as_cell(text: str) -> str:
    """For CSV: also no formula, which a spreadsheet would run."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{plain(text)}" if is_formula else plain(text)
