"""The two shapes of text that both the terminal and the web page can draw."""

from typing import NamedTuple


class Answer(NamedTuple):
    """A labelled line, such as "Energy  5.4 kJ", with smaller print below it."""

    label: str
    text: str
    detail: str = ""


class Listing(NamedTuple):
    """A table whose first column holds names, and the others figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""
