"""A made-up program, run against the tracker with ideal samples and probes on a made-up clock."""

import zlib
from collections import defaultdict

from hpctune.model.plan import BEAT_S
from hpctune.regions.probes import LINE_BYTES
from hpctune.regions.rank import RankTracker
from hpctune.regions.rate_control import RateControl
from hpctune.regions.tracker import RegionChange
from hpctune.sampling.sampler import Frame, Hit, Sample

FULL_RATE_HZ = 50
PID = 7
WAKE_S = 0.0005
START_S = 100.0


def frame(name, caller=""):
    address = zlib.crc32(name.encode())
    module = "libmpi.so.40" if name.startswith("MPI_") else "app"
    if name.startswith("py_"):
        return Frame(name, "app.py", kind="python")
    return Frame(name, module, address, address ^ zlib.crc32(caller.encode()) ^ 1)


class ScriptedProbe:
    def __init__(self, probe):
        self.probe, self.left, self.hits, self.reported = probe, probe.limit, 0, 0


class Script:
    """`with script.call("f"): script.work(0.2)` runs f for 200 ms.

    `loops` gives the address at which a function spends its time. `counter` gives the reading of the
    instruction counter at a time.
    """

    def __init__(self, slots=4, loops=None, counter=None):
        self.loops, self.slowed_s, self._counter = loops or {}, 0.0, counter
        self.rank = RankTracker(slots, window_s=0.1, max_hit_rate_hz=400)
        self.now_s, self.rate_hz = START_S, FULL_RATE_HZ
        self.hits = self.samples = self.looks = 0
        self.windows, self.moves, self.delays_s = defaultdict(list), [], []
        self.progress = None
        self._rate = RateControl(self.rank, FULL_RATE_HZ)
        self._stack = [frame("main")]
        self._sample_s = self._look_s = self.now_s + 1 / self.rate_hz
        self._probes = {}

    @property
    def regions(self):
        return {call.path[1:] for call in self.rank.tracker.regions}

    def forget_costs(self):
        self.hits = self.samples = self.looks = 0
        self.delays_s.clear()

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
                period_s, self.samples = 1 / self.rate_hz, self.samples + 1
                self.rank.feed(
                    Sample(self.now_s, PID, PID, period_s, tuple(self._stack), True, self._address)
                )
                self._sample_s += period_s * (0.9 + 0.2 * (self._sample_s * 977 % 1))  # against aliasing
            else:
                self._look()
        self._pass_until(end_s)

    def sleep(self, seconds):
        """Samples come by CPU time, so the next one waits."""
        self._sample_s += seconds
        self.work(seconds)

    @property
    def _address(self):
        return self.loops.get(self._stack[-1].name, 0)

    def _pass_until(self, time_s):
        if any(probe // LINE_BYTES == self._address // LINE_BYTES for probe in self._probes):
            self.slowed_s += time_s - self.now_s
        self.now_s = time_s

    def _reach(self, address):
        if not (armed := self._probes.get(address)) or not armed.left:
            return
        armed.left, armed.hits, self.hits = armed.left - 1, armed.hits + 1, self.hits + 1
        _, _, urgent, batch = armed.probe
        if armed.hits % (batch or 1) == 0:
            calls, armed.reported = armed.reported and armed.hits - armed.reported, armed.hits
            self.rank.feed(Hit(self.now_s, PID, address, tuple(self._stack) if urgent else (), calls=calls))
            if urgent:
                self._look_s = min(self._look_s, self.now_s + WAKE_S)

    def _look(self):
        tracker, self.looks = self.rank.tracker, self.looks + 1
        if self.progress:
            tracker.progress(*self.progress)
        if tracker.reads_instructions:
            tracker.instructions(self._counter(self.now_s), self.now_s)
        for event in tracker.take_events():
            if isinstance(event, RegionChange):
                self.moves.append((event.time_s, event.region and event.region.name))
            else:
                self.windows[event.region.name].append(event)
                self.delays_s.append(self.now_s - event.end_s)
        tracker.review(self.now_s, has_instructions=self._counter is not None)
        before, self._probes = self._probes, {}
        for probe in tracker.probes():
            armed = before.get(probe.address)
            if not (armed and armed.left and armed.probe[2:] == probe[2:]):
                armed = ScriptedProbe(probe)
            armed.left, self._probes[probe.address] = probe.limit, armed
        if (rate_hz := self._rate.choose_hz()) != self.rate_hz:
            self.rate_hz, self._sample_s = rate_hz, self.now_s + 1 / rate_hz
        self._look_s = self.now_s + min(tracker.timeout_s(), BEAT_S - self.now_s % BEAT_S)
