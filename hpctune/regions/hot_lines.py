"""Knows which code is too busy to have a probe beside it.

An armed probe slows everything in its cache line, hit or not: a tight loop 2 to 4 times on AMD Zen 4.
"""

from collections import Counter, deque

LINE_BYTES = 64
RECENT_SAMPLES = 512
HOT_SAMPLES = 3  # A line with fewer costs under half a percent.


class HotLines:
    """The cache lines of the latest samples."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque()
        self._samples: Counter[int] = Counter()

    def add(self, address: int) -> None:
        self._recent.append(address // LINE_BYTES)
        self._samples[self._recent[-1]] += 1
        if len(self._recent) > RECENT_SAMPLES:
            oldest = self._recent.popleft()
            self._samples[oldest] -= 1
            if not self._samples[oldest]:
                del self._samples[oldest]

    def is_hot(self, address: int) -> bool:
        return self._samples.get(address // LINE_BYTES, 0) >= HOT_SAMPLES
