"""Tells the owner of a job with nothing to count which option would let it be tuned."""

import re
from collections import defaultdict
from contextlib import closing
from itertools import pairwise

from hpctune.sampling.progress.log_file import LogFile

_TAIL_BYTES = 1 << 14
_NAMED_NUMBER = re.compile(r"\b([A-Za-z_]{1,20})([ \t:=#]+)(\d{1,12})(?![\d:]|\.\d)")
_STEP_WORD = re.compile(r"(?i)step|iter|batch|cycle")
_FEWEST_LINES = 3


def suggest_pattern(output: str) -> str | None:
    """A pattern for a number that rises from line to line, such as `step (\\d+)`."""
    numbers: dict[str, list[int]] = defaultdict(list)
    gaps: dict[str, set[str]] = defaultdict(set)
    for word, gap, number in _NAMED_NUMBER.findall(output):
        numbers[word].append(int(number))
        gaps[word].add(gap)
    rising = [
        word
        for word, values in numbers.items()
        if len(values) >= _FEWEST_LINES and sum(b > a for a, b in pairwise(values)) >= 0.9 * (len(values) - 1)
    ]
    best = max(rising, key=lambda word: (bool(_STEP_WORD.match(word)), len(numbers[word])), default=None)
    if best is None:
        return None
    return rf"{best} (\d+)" if gaps[best] == {" "} else rf"{best}\W+(\d+)"


def advice_for(path: str | None) -> str:
    """`path` is the file that holds the job's output, if there is one."""
    tail = b""
    if path:
        with closing(LogFile(path, old_bytes=0)) as file:
            tail, _ = file.read(_TAIL_BYTES)
    line = "nothing has been found so far to count this job's progress by, so it cannot be tuned. Run it with"
    if pattern := suggest_pattern(tail.decode(errors="replace")):
        return f"{line} --progress '{pattern}'."
    line += " --progress and a pattern for a line that it prints as it goes, such as --progress 'step (\\d+)'"
    if path:
        return f"{line}."
    return f"{line}, and send its output to a file or name one with --progress-file."
