from typing import Literal

from msgspec import Struct


class Check(Struct, frozen=True):
    """One finding. A `problem` stops tuning or measuring; a `warning` limits it."""

    area: str
    status: Literal["ok", "warning", "problem"]
    summary: str
    fix: str = ""
