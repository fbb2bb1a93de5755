"""Draws headings, answers and listings on a rich console."""

from collections.abc import Iterable

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hpctune.views.layout import Answer, Listing


def heading(console: Console, text: str) -> None:
    console.print()
    console.print(Text(text, "bold cyan"), overflow="ellipsis", no_wrap=True)


def paragraph(console: Console, text: str, style: str) -> None:
    for line in Text(text, style).wrap(console, console.width):
        line.rstrip()
        console.print(line)


def caption(console: Console, text: str) -> None:
    if text:
        paragraph(console, text, "dim")


def answer_grid(answers: Iterable[Answer]) -> Table:
    grid = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, text, detail in answers:
        grid.add_row(label, Text(text) + Text(f"\n{detail}" if detail else "", "dim"))
    return grid


def draw_answers(console: Console, answers: Iterable[Answer]) -> None:
    _print_trimmed(console, answer_grid(answers))


def _print_trimmed(console: Console, table: Table) -> None:
    """Drops the spaces at the ends of lines, which a narrower window would wrap."""
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)


def draw_listing(console: Console, listing: Listing) -> None:
    if not listing.rows:
        return
    heading(console, listing.title)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    rows = [row + [""] * (len(listing.header) - len(row)) for row in listing.rows]
    used = [n for n in range(len(listing.header)) if any(row[n] for row in rows)]
    figures_width = sum(max(cell_len(row[n]) for row in [listing.header, *rows]) + 2 for n in used if n)
    names_width = max(8, console.width - figures_width - 1)
    for n in used:
        table.add_column(
            listing.header[n], justify="right" if n and listing.header[n] else "left", no_wrap=True
        )
    for row in rows:
        table.add_row(*(Text(row[n] if n else shortened(row[n], names_width)) for n in used))
    _print_trimmed(console, table)
    caption(console, listing.caption)


def shortened(name: str, width: int) -> str:
    """A long name without its middle: C++ names differ at both ends."""
    length = width
    short = name
    while cell_len(short) > width:
        length -= 1
        short = name[: length // 3] + "…" + name[length // 3 - length :]
    return short
