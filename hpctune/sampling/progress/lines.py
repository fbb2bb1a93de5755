"""Turns a job's output into a count of its work that never falls."""

import codecs
import math
import re
import time
from collections import deque
from collections.abc import Iterator

import regex

MAX_LINE_LENGTH = 4096
MATCH_LIMIT_S = 0.25  # for one piece of output
LEAP_JUMPS = 3  # A total that rises by more than this many of its last jumps may be another count's.

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\0\ufeff]+")
_LINE_END = re.compile(r"\r\n?|[\b\f]+")  # Progress bars redraw themselves after either.
_FURTHER_DIGITS = re.compile(r"(?:[,_'’\u00a0\u202f]\d{3})+(?![,.]?\d)")
_DOTTED = re.compile(r"\d{1,3}(?:\.\d{3})+(?!\d)")
_SEPARATOR = re.compile(r"[\s_'’]")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:(?:,\d{3})+(?:\.\d*)?|(?:\.\d{3}){2,})")


def parse_number(text: str) -> float | None:
    """Takes the separators that programs and locales put between digits. `1.234` is a fraction."""
    text = _SEPARATOR.sub("", text).rstrip(",.")
    if _THOUSANDS.fullmatch(text):
        text = text.replace("," if "," in text else ".", "")
    elif "," in text:
        text = text.replace(".", "").replace(",", ".")
    try:
        number = float(text.replace("D", "e"))  # Fortran writes its exponents so.
    except ValueError:
        return None
    return number if math.isfinite(number) else None


class RunningTotal:
    """Follows the highest of the totals that any number of ranks print, and adds up over restarts."""

    def __init__(self) -> None:
        self.work = 0.0  # since the first line
        self.first_jump = 0.0  # It stands for the work that led to the first line.
        self._highest: float | None = None
        self._first = self._jump = 0.0
        self._behind: deque[float] = deque(maxlen=1 << 16)  # the totals since the highest
        self._lowest_behind = math.inf
        self._usual_behind = deque([0], maxlen=8)
        self._interrupted: deque[float] = deque(maxlen=4)  # the highest totals before the latest restarts

    def is_news(self, total: float) -> bool:
        return self._highest is not None and total > self._highest

    def is_near(self, total: float) -> bool:
        return self._highest is not None and self._highest / 2 <= total <= 2 * self._highest

    def add(self, total: float) -> None:
        if self._highest is None:
            self._highest = self._first = total
        elif total > self._highest:
            work = total - self._continued_from(total, self._highest)
            self._jump = work or self._jump
            self.first_jump = self.first_jump or self._jump
            self._usual_behind.append(len(self._behind))
            self._advance(total, work)
        else:
            self._behind.append(total)
            self._lowest_behind = min(self._lowest_behind, total)
            if self._has_restarted(total, self._highest):
                self._interrupted.append(self._highest)
                self._advance(total, total - self._lowest_behind + self._jump)

    def _continued_from(self, total: float, highest: float) -> float:
        """An evaluation may print a count of its own, and the main count then goes on where it was."""
        nearest = max((old for old in self._interrupted if highest < old <= total), default=highest)
        is_leap = total - highest > LEAP_JUMPS * self._jump
        return nearest if is_leap and total - nearest < nearest - highest else highest

    def _has_restarted(self, total: float, highest: float) -> bool:
        """Slower ranks print lower totals too, but only between the fastest rank's lines."""
        began_anew = self._lowest_behind <= max(self._first + self._jump, highest / 10)
        is_rising = self._lowest_behind < total and self._behind[-2] < total
        return began_anew and is_rising and len(self._behind) >= 2 * max(self._usual_behind) + 2

    def _advance(self, total: float, work: float) -> None:
        self.work += work
        self._highest, self._lowest_behind = total, math.inf
        self._behind.clear()


class LineCounter:
    """The pattern's first group is the running total. With none, each matching line is one step."""

    def __init__(self, pattern: str) -> None:
        self._pattern = regex.compile(pattern, regex.MULTILINE)
        self.has_totals = self._pattern.groups > 0
        self.lines = 0  # that have moved the count on
        self.not_a_number: str | None = None  # the last text that the group took and that was none
        self._total = RunningTotal()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._is_unfinished_counted = False

    @property
    def work(self) -> float:
        return self._total.work + self._total.first_jump if self.has_totals else self.lines

    @property
    def reading(self) -> float:
        """It rises as `work` does, but has no jump for what came before the first line."""
        return self._total.work if self.has_totals else self.lines

    def feed(self, data: bytes, has_skipped: bool = False) -> None:
        """Raises TimeoutError if the pattern is too slow."""
        text = self._decoder.decode(data)
        if has_skipped:
            text, self._is_unfinished_counted = text.partition("\n")[2], False
        else:
            text = self._unfinished + text
        text = _LINE_END.sub("\n", _COLOUR_CODE.sub("", text))
        last_start = text.rfind("\n") + 1
        was_counted = self._is_unfinished_counted
        self._unfinished = text[last_start : last_start + MAX_LINE_LENGTH]
        self._is_unfinished_counted = was_counted and last_start == 0
        for line_start, match in self._matches(text):
            if line_start == 0 and was_counted and not self.has_totals:
                continue
            # A bar ends its line only when it is next redrawn. Waiting for that would time every step late.
            is_unfinished = line_start == last_start
            if self._count(match, is_unfinished, is_repeat=line_start == 0 and was_counted) and is_unfinished:
                self._is_unfinished_counted = True

    def _count(self, match: regex.Match[str], is_unfinished: bool, is_repeat: bool) -> bool:
        if self.has_totals:
            total = self._number(match)
            may_be_cut = is_unfinished and match.end() == len(match.string)
            if total is None or ((may_be_cut or is_repeat) and not self._total.is_news(total)):
                return False
            before = self._total.work
            self._total.add(total)
            if self.lines and self._total.work == before:  # Another rank has printed this total already.
                return True
        self.lines += 1
        return True

    def _number(self, match: regex.Match[str]) -> float | None:
        group = next((index for index, text in enumerate(match.groups(), 1) if text), None)
        if group is None:
            return None
        text = match[group]
        # "1.000" is a thousand where that goes on from the total before.
        if dotted := _DOTTED.match(match.string, match.start(group)):
            thousands = float(dotted[0].replace(".", ""))
            if self._total.is_near(thousands):
                return thousands
        # `step (\d+)` is meant to take all of "step 12,345".
        is_open_ended = match.end(group) == match.end() and len(text) <= 3
        if is_open_ended and (further := _FURTHER_DIGITS.match(match.string, match.end())):
            text += further[0]
        number = parse_number(text)
        if number is None:
            self.not_a_number = text
        return number

    def _matches(self, text: str) -> Iterator[tuple[int, regex.Match[str]]]:
        """The first in each line. The whole text is searched at once, since most lines have none."""
        deadline_s = time.thread_time() + MATCH_LIMIT_S
        start = 0
        while start < len(text) and (match := self._search(text, start, len(text), deadline_s)):
            line_start = text.rfind("\n", 0, match.start()) + 1
            line_end = text.find("\n", match.start())
            line_end = len(text) if line_end < 0 else line_end
            if match.end() > line_end:
                match = self._search(text, line_start, line_end, deadline_s)
            if match and line_end > line_start:
                yield line_start, match
            start = line_end + 1

    def _search(self, text: str, start: int, end: int, deadline_s: float) -> regex.Match[str] | None:
        left_s = deadline_s - time.thread_time()
        if left_s <= 0:
            raise TimeoutError
        return self._pattern.search(text, start, end, concurrent=True, timeout=left_s)
