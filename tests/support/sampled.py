"""Builds the small programs of tests/sampling/programs, and runs a command under a sampler."""

import ctypes
import functools
import gc
import os
import select
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from hpctune.sampling.choose import open_sampler
from hpctune.sampling.modules import Modules
from hpctune.sampling.sampler import Sample

PROGRAMS = Path(__file__).parents[1] / "sampling" / "programs"
RATES_HZ = {"perf": 200, "proc": 100, "ptrace": 100, "auto": 100}
BURN_S = {
    "perf": 0.15,
    "proc": 0.4,
    "ptrace": 0.4,
    "auto": 0.4,
}  # how long a program stays in its hot function
_COMPILERS = {".c": "gcc", ".cpp": "g++", ".f90": "gfortran"}
_SET_PTRACER = 0x59616D61
_PATIENCE_S = 120


@functools.cache
def _build_folder():
    return tempfile.TemporaryDirectory(prefix="sampled")


@functools.cache
def build(source, *flags, compiler=None):
    """Optimised, with no frame pointers. The result is shared between tests: copy it to change it."""
    folder = tempfile.mkdtemp(dir=_build_folder().name)
    program = Path(folder, Path(source).stem)
    compiler = compiler or _COMPILERS[Path(source).suffix]
    command = [compiler, "-O2", "-fomit-frame-pointer", PROGRAMS / source, "-o", program, *flags]
    subprocess.run(command, check=True, cwd=folder)
    return program


class HeldJob:
    """A process that makes its exec on `release`, with pipes for its input and output."""

    def __init__(self, command, env=None):
        gate, self._gate = os.pipe()
        stdin, self.stdin = os.pipe()
        self.stdout, stdout = os.pipe()
        self.status = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                ctypes.CDLL(None).prctl(_SET_PTRACER, ctypes.c_ulong(os.getppid()), 0, 0, 0)
                os.dup2(stdin, 0)
                os.dup2(stdout, 1)
                os.close(self._gate)
                os.write(1, b"\n")
                if os.read(gate, 1):
                    os.execvpe(command[0], command, os.environ | (env or {}))
            finally:
                os._exit(127)
        for fd in (gate, stdin, stdout):
            os.close(fd)
        os.read(self.stdout, 1)

    def release(self):
        os.write(self._gate, b"x")

    def pause(self, seconds, wake_fds=()):
        select.select(wake_fds, [], [], seconds)

    def until(self, condition, wake_fds=()):
        deadline_s = time.monotonic() + _PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline_s
            self.pause(0.01, wake_fds)

    def tell(self, line):
        os.write(self.stdin, f"{line}\n".encode())

    def hear(self):
        self.until(lambda: select.select([self.stdout], [], [], 0)[0], [self.stdout])
        return os.read(self.stdout, 4096).decode().strip()

    def ask(self, line):
        self.tell(line)
        return self.hear()

    def has_ended(self):
        if self.status is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = os.waitstatus_to_exitcode(found[1])
        return self.status is not None

    def finish(self):
        """Ends its input, and gives its exit status."""
        with open(os.devnull, "w") as nothing:
            os.dup2(nothing.fileno(), self.stdin, inheritable=False)
        self.until(self.has_ended)
        self.pause(0)
        return self.status

    def task_status(self, field):
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if not self.has_ended():
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        for fd in (self._gate, self.stdin, self.stdout):
            os.close(fd)


class SampledJob(HeldJob):
    """Collects the sampler's events whenever it waits."""

    def __init__(self, kind, command, env=None, rate_hz=None):
        gc.freeze()  # a full collection of pytest's heap would stall the sampler for longer than a call lasts
        super().__init__(command, {"BURN_S": str(BURN_S[kind])} | (env or {}))
        self.events = []
        rate_hz = rate_hz or RATES_HZ[kind]
        self.sampler = open_sampler(kind, self.pid, rate_hz, Modules())
        self.release()

    def pause(self, seconds, wake_fds=()):
        if self.sampler:
            self.events += self.sampler.wait(seconds, wake_fds)
        else:
            super().pause(seconds, wake_fds)

    def stop_sampling(self):
        if self.sampler:
            self.sampler.close()
        self.sampler = None

    def found(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def __exit__(self, *_):
        self.stop_sampling()
        super().__exit__()


def samples_of(kind, command, **options):
    with SampledJob(kind, command, **options) as job:
        assert job.finish() == 0
        return job.found(Sample)


def steady_samples(kind, command):
    """From a program that is still running, as callers beyond a sample's copy must be read from it."""
    with SampledJob(kind, command, {"BURN_S": "100"}) as job:
        job.until(
            lambda: max(Counter(sample.frames for sample in job.found(Sample)).values(), default=0) > 20
        )
        return job.found(Sample)


def names(frames, start="main"):
    """From `start` inwards, or all where it is missing."""
    every = [frame.name for frame in frames]
    return every[every.index(start) :] if start in every else every


def time_in(samples, name):
    return sum(sample.weight_s for sample in samples if name in names(sample.frames, None))


def usual_sample(samples):
    """One with the stack that holds the most time."""
    times_s = Counter()
    for sample in samples:
        times_s[sample.frames] += sample.weight_s
    frames = max(times_s, key=times_s.get)
    return next(sample for sample in samples if sample.frames == frames)
