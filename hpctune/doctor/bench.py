"""Holds a node at one setting after another, and measures speed and power at each."""

import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from statistics import fmean

from msgspec import Struct

from hpctune.doctor import load, worker
from hpctune.hardware import allocation
from hpctune.hardware.knobs import AXES, has_devices
from hpctune.hardware.meters import Meters, open_meters
from hpctune.hardware.roots import Roots, cpu_model
from hpctune.hardware.session.acquisition import take_knobs
from hpctune.hardware.session.held_knobs import HeldKnobs
from hpctune.model.errors import HpctuneError
from hpctune.model.settings import Setting
from hpctune.privileged import processes

TICK_S = 0.1
SETTLE_S = 0.1


class Point(Struct, frozen=True):
    """One measurement. A frequency of None is the node's own."""

    load: str
    core_mhz: int | None
    uncore_mhz: int | None
    work_per_s: float
    watts: float | None  # the metered total
    watts_by_domain: dict[str, float]
    delivered_core_mhz: int | None  # as the kernel tells it
    gpu_mhz: int | None = None


@dataclass
class Bench:
    held: HeldKnobs
    meters: Meters
    machine: str
    clock: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep
    run_load: Callable[[str], AbstractContextManager[Callable[[], float | None]]] = load.running
    make_step: Callable[[str], worker.Step] = lambda name: worker.LOADS[name](load.NODE_BUFFER_BYTES)

    def measure(self, name: str, settings: list[Setting], each_s: float) -> list[Point]:
        with self.run_load(name) as work_done:
            while work_done() is None:
                self.sleep(TICK_S)
            points = []
            for setting in settings:
                self.held.apply(setting)
                self.sleep(SETTLE_S)
                points.append(
                    self.watch(name, setting, work_done, self._timer(max(each_s - SETTLE_S, TICK_S)))
                )
        self.held.apply(Setting())
        return points

    def _timer(self, duration_s: float) -> Callable[[], bool]:
        end_s = self.clock() + duration_s

        def tick() -> bool:
            self.sleep(max(min(TICK_S, end_s - self.clock()), TICK_S / 2))
            return self.clock() < end_s

        return tick

    def watch(
        self, name: str, setting: Setting, work_done: Callable[[], float | None], tick: Callable[[], bool]
    ) -> Point:
        """`tick` waits a moment, and says whether to go on."""
        start_s, start_work = self.clock(), work_done() or 0
        self.meters.sample(start_s)
        joules: dict[str, float] = defaultdict(float)
        seconds: dict[str, float] = defaultdict(float)
        speeds_khz, now_s, going = [], start_s, True
        busy = [knob for knob in self.held.knobs.get("core", ()) if knob.cpus & os.sched_getaffinity(0)]
        while going:
            speeds_khz += [khz for knob in busy[:4] if (khz := knob.read_speed_khz())]
            going, previous_s, now_s = tick(), now_s, self.clock()
            for domain, watts in self.meters.sample(now_s):
                if watts is not None:
                    joules[domain] += watts * (now_s - previous_s)
                    seconds[domain] += now_s - previous_s
        by_domain = {domain: joules[domain] / seconds[domain] for domain in joules}
        total = [domain.name for domain in self.meters.domains if domain.in_total]
        is_metered = total and all(domain in by_domain for domain in total)
        return Point(
            name,
            setting.get("core"),
            setting.get("uncore"),
            work_per_s=((work_done() or 0) - start_work) / (now_s - start_s),
            watts=sum(by_domain[domain] for domain in total) if is_metered else None,
            watts_by_domain=by_domain,
            delivered_core_mhz=round(fmean(speeds_khz) / 1000) if speeds_khz else None,
            gpu_mhz=setting.get("gpu"),
        )


def _axes_to_try(roots: Roots) -> list[str]:
    """Trying NVIDIA's clocks removes a lock that the site has not named, so the site must agree."""
    if has_devices(roots, "gpu") and not allocation.job_site(roots).set_gpu_clocks:
        return [axis for axis in AXES if axis != "gpu"]
    return list(AXES)


@contextmanager
def open_bench(roots: Roots) -> Iterator[Bench]:
    """Takes the knobs, and restores them however the block ends."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if job_id is None and not roots.is_simulated and (jobs := processes.running_jobs()):
        raise HpctuneError(f"probing would slow job {min(jobs)}: run it with `srun --exclusive`.")
    try:
        held = take_knobs(roots, job_id, lambda notice: None, _axes_to_try(roots))
    except HpctuneError as error:
        reason = str(error).rstrip(".").replace("see `hpctune doctor`", "mend what `hpctune doctor` finds")
        raise HpctuneError(f"cannot probe: {reason}.") from error
    handlers = {
        number: signal.signal(number, lambda number, frame: sys.exit(128 + number))
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
        if signal.getsignal(number) != signal.SIG_IGN  # A signal that is ignored, as under nohup, stays so.
    }
    try:
        meters = open_meters(roots, lambda notice: None)
        try:
            yield Bench(held, meters, f"simulated {cpu_model()}" if roots.is_simulated else cpu_model())
        finally:
            meters.close()
    finally:
        for number in handlers:
            signal.signal(number, signal.SIG_IGN)  # Slurm sends SIGTERM twice, and people repeat Ctrl-C.
        failures = held.restore()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if failures:
            raise HpctuneError(f"{failures[0]}: run `hpctune restore`.")
