"""What a sample, a probe's hit and an armed probe take from a program that shares the sampler's core.

Usage: python benchmarks/sampler_cost.py [ROUNDS]
       python benchmarks/sampler_cost.py lmp|gmx ...   a settled watcher of a real code, and attaching to it

The program reads the clock in a tight loop. What its CPU time exceeds the loop's gapless turns by is
what the kernel took from it; the CPU time of the sampler's own processes is added. Settings take turns.
"""

import contextlib
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import msgspec

from benchmarks.agreement import CODES
from hpctune.config.run_options import RunOptions
from hpctune.model.events import RegionEntered, Window
from hpctune.proc_stat import TICK_S, read_status
from hpctune.protocol import messages
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.rank.observer import Observer
from hpctune.rank.spot_check import SpotCheck
from hpctune.rank.watched_rank import WatchedRank
from hpctune.sampling.choose import open_sampler
from hpctune.sampling.modules import Modules
from hpctune.sampling.sampler import Hit, Probe, Sample
from hpctune.slurm.placement import locate
from tests.support.sampled import SampledJob

SPAN_S = 1.0
QUIET_RATE_HZ = 0.1
RATES_HZ = {"perf": 50, "proc": 50, "ptrace": 20}
HIT_RATE_HZ = 200
SETTLING_S, SETTLED_S = 65, 60
PROGRAM = r"""
#include <stdio.h>
#include <time.h>
#define now() read_clock(CLOCK_MONOTONIC)
#define cpu() read_clock(CLOCK_THREAD_CPUTIME_ID)
static double read_clock(clockid_t clock) {
  struct timespec t;
  clock_gettime(clock, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}
__attribute__((noipa)) void step(void) {}
__attribute__((noipa)) void never(void) {}
__attribute__((noipa, aligned(64))) unsigned long spin(unsigned long state, long steps) {
  do state ^= state << 13, state ^= state >> 7; while (--steps);
  return state;
}
__attribute__((noipa)) void measure(int depth, double span, double pace) {
  volatile char frame[400];
  if (depth) { measure(depth - 1, span, pace); frame[0] = 0; return; }
  double began = cpu(), last = now(), end = last + span, next = last, lost = 0;
  long turns = 0;
  for (double time; (time = now()) < end; last = time, turns++) {
    if (time - last > 5e-7) lost += time - last;
    if (time > next) step(), next += pace;
  }
  double ended = cpu(), kept = last - end + span - lost;
  spin(1, 20000000);
  printf("%g %g %g\n", ended - began - kept, kept / turns, cpu() - ended);
}
int main(void) {
  setvbuf(stdout, 0, _IOLBF, 0);
  printf("%p %p %p\n", step, never, spin);
  for (double span, pace; scanf("%lf %lf", &span, &pace) == 2;) measure(15, span, pace);
}
"""


def measure(job: SampledJob, rate_hz: float, probes: list[Probe]) -> tuple[float, float, int, float]:
    """Time lost, time for one turn of the loop, the number of samples and hits, and the time for `spin`."""
    job.sampler.set_rate(rate_hz)
    job.sampler.arm(job.pid, job.pid, probes)
    job.events.clear()
    before_s = time.process_time()
    job.tell(f"{SPAN_S} {1 / HIT_RATE_HZ}")
    end_s = time.monotonic() + SPAN_S
    while time.monotonic() < end_s:
        job.pause(0.25, [job.stdout])
        job.sampler.arm(job.pid, job.pid, probes)
    lost_s, turn_s, spin_s = map(float, job.hear().split())
    lost_s += time.process_time() - before_s
    return lost_s, turn_s, len(job.found(Sample)) + len(job.found(Hit)), spin_s


def show(title: str, values: list[float], unit: str) -> None:
    low, middle, high = statistics.quantiles(values)
    print(f"  {title:<34}{middle:8.2f} {unit}  (quartiles {low:.2f} to {high:.2f})")


def report(kind: str, program: Path, rounds: int) -> None:
    rate_hz, rows, beside = RATES_HZ[kind], [], []
    with SampledJob(kind, [program], rate_hz=rate_hz) as job:
        step, never, spin = (int(word, 16) for word in job.hear().split())
        measure(job, rate_hz, [])  # loads the symbols
        can_probe = job.sampler.probe_slots > 0
        for _ in range(rounds):
            sampled = armed = hit = measure(job, rate_hz, [])
            if can_probe:
                armed = measure(job, rate_hz, [Probe(never, 1)])
                hit = measure(job, rate_hz, [Probe(step, 1000)])
                beside.append(measure(job, rate_hz, [Probe(spin, 1000)])[3] / armed[3])
            rows.append((measure(job, QUIET_RATE_HZ, []), sampled, armed, hit))
    print(f"{kind}, {rate_hz} samples a second:")
    show("core taken by sampling", [100 * (s[0] - q[0]) / SPAN_S for q, s, _, _ in rows], "% ")
    show("one sample, with its unwinding", [1e6 * (s[0] - q[0]) / max(s[2], 1) for q, s, _, _ in rows], "µs")
    if not can_probe:
        return
    show("one hit", [1e6 * (h[0] - s[0]) / max(h[2] - s[2], 1) for _, s, _, h in rows], "µs")
    show("slowdown from an armed probe", [100 * (a[1] / s[1] - 1) for _, s, a, _ in rows], "% ")
    show("time of a loop beside a probe", beside, "× ")


def report_settled(code: str) -> None:
    """The watcher's own code in this process, with a socket in place of the agent."""
    line = CODES[code]() + " -nsteps -1" * (code == "gmx")
    if code == "lmp":
        Path("in.melt").write_text(Path("in.melt").read_text().replace("run 2000", "run 2000000"))
    near, far = socket.socketpair()
    agent = messages.Channel(far, msgspec.json.Decoder(messages.FromWatcher))
    channel = messages.Channel(near, msgspec.json.Decoder(messages.Farewell))
    placement, heard = locate(os.environ), []
    with SampledJob("perf", ["sh", "-c", f"exec {line} >out 2>&1"], rate_hz=50) as job:
        observer = Observer(
            WatchedRank(job.pid, [], RunOptions(), placement), job.sampler, channel, Rendezvous(placement), 1
        )

        def look() -> float:
            before_s = time.process_time()
            observer.look(())
            channel.flush()
            spent_s = time.process_time() - before_s
            heard.extend(agent.receive())
            return spent_s

        settling_s = spent_s = 0.0
        while read_status(job.pid).cpu_ticks * TICK_S < SETTLING_S:
            settling_s += look()
        start_s, wakes = time.monotonic(), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        first = len(heard)
        while (elapsed_s := time.monotonic() - start_s) < SETTLED_S:
            spent_s += look()
        wakes = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - wakes
        windows = [window for window in heard[first:] if isinstance(window, Window)]
        lengths_s = [window.end_s - window.start_s for window in windows]
        costs = [message.costs for message in heard[first:] if isinstance(message, messages.Sampled)]
        hit_share = (costs[-1].interrupted_s - costs[0].interrupted_s) / (
            costs[-1].job_cpu_s - costs[0].job_cpu_s
        )
        print(f"{code}: {[event.region for event in heard if isinstance(event, RegionEntered)]}")
        print(f"  windows: {dict(Counter((window.unit, window.work) for window in windows))}")
        print(f"  median {statistics.median(lengths_s):.2f} s, covering {sum(lengths_s) / elapsed_s:.1%}")
        print(f"  watcher: {settling_s:.2f} CPU s to settle, then {spent_s / elapsed_s:.3%} of a core")
        print(f"  {wakes / elapsed_s:.2f} wake-ups a second; hits take {hit_share:.4%} of the job")
        job.stop_sampling()
        report_attaching(job.pid)


def report_attaching(pid: int) -> None:
    modules, attaches_ms, checks_ms = Modules(), [], []
    for _ in range(8):
        before_s = time.process_time()
        open_sampler("perf", pid, 20, modules, is_held=False).close()
        attaches_ms.append(1e3 * (time.process_time() - before_s))
        before_s, check = time.process_time(), SpotCheck(pid, modules)
        for _ in range(2):
            time.sleep(0.5)
            check.collect()
        check.finish()
        checks_ms.append(1e3 * (time.process_time() - before_s))
    show("attaching and letting go", attaches_ms, "ms")
    show(f"a check of 1 s (first: {checks_ms[0]:.0f} ms)", checks_ms[1:], "ms")


def main() -> None:
    if codes := [word for word in sys.argv[1:] if word in CODES]:
        for code in codes:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                report_settled(code)
        return
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "gaps")
        subprocess.run(["gcc", "-O2", "-xc", "-", "-o", program], input=PROGRAM, text=True, check=True)
        for kind in RATES_HZ:
            report(kind, program, int(sys.argv[1]) if len(sys.argv) > 1 else 11)


if __name__ == "__main__":
    main()
