"""One finding of the doctor."""

from typing import Literal

from msgspec import Struct

Status = Literal["ok", "warning", "problem"]


class Check(Struct, frozen=True):
    """A `problem` stops tuning or measuring; a `warning` limits it."""

    area: str
    status: Status
    summary: str
    fix: str = ""

    @classmethod
    def from_line(cls, area: str, status: Status, line: str) -> "Check":
        """From a message in the usual form, "what is wrong: what to do"."""
        summary, colon, fix = line.rpartition(": ")
        return (
            cls(area, status, sentence(summary), sentence(fix))
            if colon
            else cls(area, status, sentence(line))
        )


def sentence(text: str) -> str:
    """With a capital and a full stop. A key such as lend_energy keeps its spelling."""
    is_key = "_" in text.partition(" ")[0]
    return (text if is_key else text[:1].upper() + text[1:]).removesuffix(".") + "."
