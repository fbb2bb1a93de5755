"""A made-up program, run against the tracker with ideal samples and probes on a made-up clock."""

import zlib
from collections import defaultdict

from hpctune.regions.hot_lines import LINE_BYTES
from hpctune.regions.rank import RankTracker
from hpctune.regions.tracker import RegionChange
from hpctune.regions.work import HitRates
from hpctune.sampling.sampler import Frame, Hit, Sample

PERIOD_S = 0.02
PID = 7


def frame(name, caller="", module="app"):
    address = zlib.crc32(name.encode())
    return Frame(
        name,
        "libmpi.so.40" if name.startswith("MPI_") else module,
        address,
        address ^ zlib.crc32(caller.encode()) ^ 1,
    )


class Script:
    """`with script.call("f"): script.work(0.2)` runs f for 200 ms.

    `loops` gives the address at which a function spends its time.
    """

    def __init__(self, slots=4, loops=None):
        self.loops, self.slowed_s = loops or {}, 0.0
        self.rank = RankTracker(slots, window_s=0.5, hit_rates=HitRates(200, 400))
        self.now_s, self.hits = 100.0, 0
        self.windows, self.moves = defaultdict(list), []
        self._stack = [frame("main")]
        self._sample_s = self._look_s = self.now_s + PERIOD_S
        self._probes, self._allowed = {}, {}

    @property
    def regions(self):
        return {call.path[1:] for call in self.rank.tracker.regions}

    def call(self, name):
        self._stack.append(frame(name, self._stack[-1].name))
        self._reach(self._stack[-1].entry)
        return self

    def __enter__(self):
        pass

    def __exit__(self, *_):
        self._reach(self._stack.pop().return_address)

    def run(self, name, seconds):
        with self.call(name):
            self.work(seconds)

    def work(self, seconds):
        end_s = self.now_s + seconds
        while min(self._sample_s, self._look_s) < end_s:
            self._pass_until(min(self._sample_s, self._look_s))
            if self.now_s == self._sample_s:
                self.rank.feed(
                    Sample(self.now_s, PID, PID, PERIOD_S, tuple(self._stack), True, self._address)
                )
                self._sample_s += PERIOD_S * (0.9 + 0.2 * (self._sample_s * 977 % 1))  # against aliasing
            else:
                self._look()
        self._pass_until(end_s)

    @property
    def _address(self):
        return self.loops.get(self._stack[-1].name, 0)

    def _pass_until(self, time_s):
        if any(probe // LINE_BYTES == self._address // LINE_BYTES for probe in self._probes):
            self.slowed_s += time_s - self.now_s
        self.now_s = time_s

    def _reach(self, address):
        if self._allowed.get(address):
            self._allowed[address] -= 1
            self.hits += 1
            urgent = self._probes[address].urgent
            self.rank.feed(Hit(self.now_s, PID, address, tuple(self._stack) if urgent else ()))
            if urgent:
                self._look_s = min(self._look_s, self.now_s + 0.0005)

    def _look(self):
        tracker = self.rank.tracker
        for item in tracker.take_events():
            if isinstance(item, RegionChange):
                self.moves.append((item.time_s, item.region and item.region.name))
            else:
                self.windows[item.region.name].append(item)
        tracker.review(self.now_s, has_instructions=False)
        self._probes = {probe.address: probe for probe in tracker.probes(self.now_s)}
        self._allowed = {address: probe.limit for address, probe in self._probes.items()}
        self._look_s = self.now_s + tracker.timeout_s(self.now_s)
