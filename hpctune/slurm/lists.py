"""Slurm's short forms for lists of counts and of hosts."""

import re
from collections.abc import Iterator
from itertools import product


def expand_counts(text: str) -> list[int]:
    """`72(x2),36` gives 72, 72, 36."""
    runs = re.findall(r"(\d{1,6})(?:\(x(\d{1,6})\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def expand_hosts(host_list: str) -> Iterator[str]:
    """`a[01-02,7],b` gives a01, a02, a7, b."""
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", host_list):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = (_numbers(part) if index % 2 else [part] for index, part in enumerate(parts))
        yield from map("".join, product(*choices))


def _numbers(spans: str) -> list[str]:
    return [
        str(number).zfill(len(first))
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans)
        for number in range(int(first), int(last or first) + 1)
    ]
