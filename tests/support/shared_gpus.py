"""Jobs that start, end and die in any order on a shared node with four GPUs.

python -m tests.support.shared_gpus FIRST_SEED COUNT

The hooks, the setters and NVIDIA's binding are real. Hooks and runs are forks of this process, which is
quick. The stand-in library itself counts each call that touches another job's GPU.
"""

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass

import pynvml  # noqa: F401  (the forks then need not import it)

from hpctune.hardware import allocation, devices
from hpctune.hardware.roots import Roots
from hpctune.hardware.session.acquisition import take_knobs
from hpctune.model.errors import HpctuneError
from hpctune.model.settings import Setting
from hpctune.privileged import job_gpus, run_hook, setter  # noqa: F401
from tests.support.faults import send
from tests.support.gpus import gpu_node
from tests.support.hooked import NOBODY

USERS = (NOBODY, NOBODY, NOBODY - 1)
STEPS_MHZ = (705, 765, 840, 915, 975, 1050)
EVENTS_IN_A_SEQUENCE = 16
WEIGHTS = {
    "start": 8, "start_shard": 1, "start_exclusive": 1, "run": 8, "finish_run": 1, "kill_run": 2,
    "kill_setter": 2, "stop_setter": 1, "end": 3, "end_with_no_epilog": 2, "requeue": 1,
    "hang_driver": 1, "lose_gpu": 1, "recover": 4, "tick": 1,
}  # fmt: skip


@dataclass
class Job:
    id: int
    uid: int
    numbers: list[int]  # Slurm's, of its GPUs
    kind: str = "gpu"  # or "shard", "exclusive" or "cpu"
    is_served: bool = True  # False once a fault may have cost it its setter
    run_pid: int = 0
    mhz: int = 0  # at which its run is known to hold its GPUs


class Sequence:
    """Each public method is an event, and returns whether it could happen."""

    def __init__(self, node, seed):
        self.node, self.luck, self.jobs, self.harms = node, random.Random(seed), [], []
        self.next_id = 70_000_000 + 100 * seed
        self.before = node.node.state()

    def start(self, kind="gpu", job_id=None):
        taken = {n for job in self.jobs if (job.kind, kind) != ("shard", "shard") for n in job.numbers}
        free = [number for number in range(4) if number not in taken]
        if not free or (kind == "exclusive" and self.jobs):
            return False
        count = {"gpu": self.luck.choice((1, 1, 2)), "shard": 1, "exclusive": 4, "cpu": 0}[kind]
        numbers = sorted(self.luck.sample(free, min(count, len(free))))
        self.next_id += 1
        uid = NOBODY if kind == "exclusive" else self.luck.choice(USERS)
        job = Job(job_id or self.next_id, uid, numbers, kind, is_served=not self._has_fault())
        self.jobs.append(job)
        for gpu in self._gpus(job):
            gpu.owner = -1 if kind == "shard" else job.id
        self._hook("prolog", job)
        self._check_unlocked(job, "after its prolog")
        return True

    def start_shard(self):
        return self.start("shard")

    def start_exclusive(self):
        return self.start("exclusive")

    def run(self):
        if not (job := self._pick(lambda job: not job.run_pid and (job.is_served or not self._setter(job)))):
            return False
        mhz, (answer, tell) = self.luck.choice(STEPS_MHZ), os.pipe()
        job.run_pid = self._fork(job, lambda: self._tune(job, mhz, tell))
        os.close(tell)
        has_tuned = os.read(answer, 1) == b"y"
        os.close(answer)
        if job.kind == "shard" and has_tuned:
            self.harms.append("a job with a shard was given a clock")
        elif job.kind != "shard" and job.is_served and not self._has_fault():
            job.mhz = mhz
        return True

    def finish_run(self):
        if not (job := self._pick(lambda job: job.mhz and job.is_served)):
            return False
        self._end_run(job, signal.SIGTERM)
        self._check_unlocked(job, "after its run")
        return True

    def kill_run(self):
        if not (job := self._pick(lambda job: job.run_pid)):
            return False
        self._end_run(job, signal.SIGKILL)
        if job.is_served and not self._wait(lambda: not any(gpu.high for gpu in self._gpus(job))):
            self.harms.append("the setter did not reset after a killed run")
        time.sleep(0.02)  # A caller that comes while the setter still says goodbye is turned away.
        return True

    def kill_setter(self, number=signal.SIGKILL):
        if not (job := self._pick(self._setter)) or not (pid := self._setter(job)):
            return False
        job.is_served = False
        send([pid], number)
        return number != signal.SIGKILL or self._wait(lambda: not self._setter(job))

    def stop_setter(self):
        return self.kill_setter(signal.SIGSTOP)

    def end(self, has_epilog=True, job=None):
        if not (job := job or self._pick(lambda job: True)):
            return False
        self._end_run(job, signal.SIGKILL)
        self.jobs.remove(job)
        if has_epilog:
            self._hook("epilog", job)
            self._check_unlocked(job, "after its epilog")
        for number in set(job.numbers) - {n for other in self.jobs for n in other.numbers}:
            self.node.by_index(number).owner = 0
        return True

    def end_with_no_epilog(self):
        return self.end(has_epilog=False)

    def requeue(self):
        job = self._pick(lambda job: job.kind == "gpu")
        return bool(job) and self.end(self.luck.random() < 0.5, job) and self.start(job_id=job.id)

    def hang_driver(self, fault="hangs"):
        if self._has_fault():
            return False
        number = self.luck.randrange(4)
        setattr(self.node.by_index(number), fault, 1)
        for job in self.jobs:
            if number in job.numbers:
                job.is_served = False
        return True

    def lose_gpu(self):
        return self.hang_driver("is_lost")

    def recover(self):
        had_fault = self._has_fault()
        for gpu in self.node.gpus:
            gpu.hangs = gpu.is_lost = 0
        return had_fault

    def tick(self):
        self._hook("tick", None)
        return True

    def check(self):
        if any(gpu.trespasses for gpu in self.node.gpus):
            self.harms.append("a job moved another's GPU")
        for job in self.jobs:
            if job.mhz and any(gpu.high != job.mhz for gpu in self._gpus(job)):
                self.harms.append(f"job {job.id} does not have the clock that it asked for")
        if self.jobs and self.jobs[0].kind in ("gpu", "shard") and self.node.node.state() != self.before:
            self.harms.append("a file is changed or granted on the shared node")

    def close(self):
        """The driver recovers and all jobs end. One more comes, as only a prolog finds a skipped epilog."""
        self.recover()
        while self.end():
            self.check()
        self.start("cpu")
        self.end()
        left = {
            "a clock is locked": any(self.node.limits()),
            "a setter lives": not self._wait(lambda: not self.node.setter()),
            "a grant is on record": allocation.all_grants(self.node.node.roots),
            "a file is changed": self.node.node.state() != self.before,
        }
        self.harms += [harm for harm, is_so in left.items() if is_so]

    def _pick(self, fits):
        jobs = list(filter(fits, self.jobs))
        return self.luck.choice(jobs) if jobs else None

    def _gpus(self, job):
        return [self.node.by_index(number) for number in job.numbers]

    def _has_fault(self):
        return any(gpu.hangs or gpu.is_lost for gpu in self.node.gpus)

    def _setter(self, job):
        """Its process id, while it lives."""
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            try:
                with (
                    open(f"/proc/{pid}/cmdline", "rb") as line,
                    open(f"/proc/{pid}/environ", "rb") as environ,
                ):
                    marks = f"SLURM_JOB_ID={job.id}\0".encode(), os.fsencode(self.node.folder)
                    if line.read().endswith(b"_setter\0") and all(map(environ.read().__contains__, marks)):
                        return pid
            except OSError:
                pass
        return 0

    def _check_unlocked(self, job, when):
        if any(gpu.high and not (gpu.hangs or gpu.is_lost) for gpu in self._gpus(job)):
            self.harms.append(f"a GPU of job {job.id} is locked {when}")

    def _wait(self, condition):
        deadline_s = time.monotonic() + 20
        while not condition() and time.monotonic() < deadline_s:
            time.sleep(0.01)
        return condition()

    def _hook(self, name, job):
        self.node.queue({each.id: each.kind for each in self.jobs})
        os.waitpid(self._fork(job, lambda: run_hook(name)), 0)

    def _end_run(self, job, number):
        if job.run_pid:
            os.kill(job.run_pid, number)
            os.waitpid(job.run_pid, 0)
        job.run_pid = job.mhz = 0

    def _fork(self, job, work):
        if pid := os.fork():
            return pid
        try:
            os.environ.clear()
            os.environ.update(self.node.environ | {"_HPCTUNE_LIBRARIES": str(self.node.folder)})
            if job:
                os.environ.update(self.node.shared_job(job.id, job.numbers, job.uid))
            if job and job.kind == "exclusive":
                os.environ["SLURM_JOB_OVERSUBSCRIBE"] = "NO"
            if any(gpu.hangs for gpu in self.node.gpus):
                devices.CALL_LIMIT_S = 0.7  # in place of 3 s, which would make the sequences slow
            os.dup2(os.open(self.node.folder / "hooks.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            work()
        finally:
            os._exit(0)

    def _tune(self, job, mhz, tell):
        """As the agent does it: it asks for every clock that there is."""
        os.setgid(NOBODY)
        os.setuid(job.uid)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            held = take_knobs(Roots.from_environ(), str(job.id), lambda notice: None)
            held.apply(Setting(gpu=mhz, core=2000))
            if not any(gpu.hangs for gpu in self._gpus(job)):
                held.settle()
        except HpctuneError as error:
            print(f"run of job {job.id}: {error}", file=sys.stderr)
            return
        os.write(tell, b"y")
        signal.sigwait({signal.SIGTERM})
        held.restore()


def run_sequences(seeds):
    """Gives how often each event happened, and the harms by seed."""
    happened, harms = Counter(), {}
    with gpu_node(is_powered=False) as node:
        node.share()
        for seed in seeds:
            sequence, history = Sequence(node, seed), []
            while len(history) < EVENTS_IN_A_SEQUENCE and not sequence.harms:
                (event,) = sequence.luck.choices(list(WEIGHTS), list(WEIGHTS.values()))
                if getattr(sequence, event)():
                    history.append(event)
                    sequence.check()
            sequence.close()
            happened.update(history)
            if sequence.harms:
                harms[seed] = [*sequence.harms, history, (node.folder / "hooks.log").read_text()[-3000:]]
            for gpu in node.gpus:
                gpu.trespasses = 0
            (node.folder / "hooks.log").unlink()
    return happened, harms


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(json.dumps(run_sequences(range(first, first + count))))
