"""One trial: a real `hpctune run` on a fake node, one fault at a seeded moment, and four verdicts."""

import contextlib
import os
import random
import signal
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow.parquet

from hpctune.privileged.leftovers import restore_node
from hpctune.store.run_folder.reader import open_run
from hpctune.store.run_folder.series import read_power, read_timeline
from tests.support import fake_node
from tests.support.hooked import HPCTUNE
from tests.support.jobs import as_json
from tests.support.slurm import wait_for

PROGRAMS = Path(__file__).parents[1] / "faults/programs"
POLICIES = {  # the flags of each, and how the job behaves under it
    "static": (("--core-mhz", "1000", "--uncore-mhz", "1200"), "light"),
    "paper": (("--core-mhz", "2000", "--uncore-mhz", "1800"), "busy"),
    "guarded": (("--power-offset", "0", "--max-slowdown", "30"), "steady"),
}
UNTUNED_W = 110
COMPARING_S = 4.0  # so that there is a saving to get wrong
CLAIM_SLACK_PERCENT = 2.0
KILLED = -signal.SIGKILL


def build(folder):
    for name, flags in (("job", []), ("stepped_clock", ["-shared", "-fPIC"])):
        subprocess.run(["gcc", "-O2", *flags, "-o", folder / name, PROGRAMS / f"{name}.c"], check=True)
    return folder


def tuned_job(programs, out):
    return (
        "hpctune",
        "run",
        "--policy",
        "static",
        *POLICIES["static"][0],
        "--out",
        out,
        "--",
        programs / "job",
        0,
        "light",
    )


def processes_of(node, owner=None):
    """The live processes of a fake node's runs, by name. Only they have its path in their environment."""
    mark, found = f"HPCTUNE_SYSFS_ROOT={node.roots.sysfs}\0".encode(), {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if (
                owner in (None, os.stat(f"/proc/{pid}").st_uid)
                and mark in Path(f"/proc/{pid}/environ").read_bytes()
            ):
                found.setdefault(Path(f"/proc/{pid}/comm").read_text().strip(), []).append(int(pid))
    return found


def send(pids, *numbers):
    """Whether any was there to get it."""
    reached = False
    for number in numbers:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
                reached = True
    return reached


def kill_all(node, owner=None):
    """All are stopped first, so that none can restore the node for another."""
    reached = False
    while pids := [pid for pids in processes_of(node, owner).values() for pid in pids]:
        reached |= send(pids, signal.SIGSTOP, signal.SIGKILL)
        time.sleep(0.01)
    return reached


def check_data(folder):
    """Opens a run as `report` and as a data frame would. Gives the nodes' records."""
    run = open_run(folder)
    for files in run.nodes.values():
        times_s = read_power(files, run.started_unix_s).total.time_s
        assert all(times_s[1:] > times_s[:-1]) and all((times_s >= -1) & (times_s < 600)), "times are wrong"
        read_timeline(files, run.started_unix_s)
    if any(folder.glob("power/*.parquet")):
        assert {"time", "watts"} <= set(pyarrow.parquet.read_table(folder / "power").column_names)
    return list(run.records())


@dataclass
class Verdict:
    fault: str
    moment: str
    policy: str = ""
    landed: bool = False  # its target still existed
    while_tuned: bool = False
    broken_job: list[str] = field(default_factory=list)
    node_changed: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    claimed: bool = False  # the report gives a saving
    wrong_saving: list[str] = field(default_factory=list)

    @property
    def harms(self):
        return self.broken_job + self.node_changed + self.unreadable + self.wrong_saving


class Trial:
    """The job runs until the trial closes its input, so a slow machine moves no moment past its end."""

    def __init__(self, folder, programs, fault, seed, moment=None, policy=None):
        self.random = random.Random(seed)
        self.folder, self.programs, self.fault = folder, programs, fault
        self.moment = moment or self.random.choices(("start", "tuned", "recorded", "end"), (3, 3, 2, 2))[0]
        self.policy = policy or self.random.choices(list(POLICIES), (6, 1, 3))[0]
        if fault in STOP_TUNING:
            self.moment, self.policy = "tuned", "guarded"
        self.sampler = "ptrace" if self.random.random() < 0.15 and self.policy != "guarded" else "auto"
        self.node = fake_node.small(folder, os.cpu_count())
        self._last_w = 100.0
        self.node.counters[next(iter(self.node.counters))][0] = self._package_w
        self.out = folder / "disk/run"
        self.out.parent.mkdir()
        self.prefix, self.environ = [], {"XDG_STATE_HOME": str(folder / "state"), "HOME": str(folder)}
        self.ranks = []
        self.may_end_as = []  # statuses that the fault itself causes, for one rank or all
        self.needs_restore = False  # no part of hpctune is left that could do it
        self.loses_data = False
        self.cleanup = contextlib.ExitStack()

    @property
    def learning(self):
        return self.policy != "static"

    def _package_w(self):
        """Power follows the uncore's limit, so the node's true saving is known."""
        try:
            watts = 100 * (0.4 + 0.6 * self.node.uncore_cap() / 2_400_000)
        except (OSError, ValueError):  # the limit that was last written still holds
            return self._last_w
        self._last_w = watts
        return watts

    def launch(self, count, out):
        for rank in range(count):
            status = self.random.choice((0, 0, 3))
            ids = {"JOB_ID": 100 + len(self.ranks) - rank, "STEP_ID": 0, "PROCID": rank, "LOCALID": rank}
            ids |= {"NTASKS": count, "NODEID": 0, "STEP_TASKS_PER_NODE": count}
            process = subprocess.Popen(
                [
                    *(*self.prefix, HPCTUNE, "run", "--policy", self.policy, *POLICIES[self.policy][0]),
                    *("--sampler", self.sampler, "--out", out, "--"),
                    *(self.programs / "job", str(status), POLICIES[self.policy][1]),
                ],
                env=self.node.environ
                | self.environ
                | {f"SLURM_{key}": str(value) for key, value in ids.items()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.cleanup.enter_context(open(self.folder / "stderr", "a")),  # noqa: SIM115
            )
            self.ranks.append((self.cleanup.enter_context(process), status))
            self.cleanup.callback(process.kill)

    def is_tuned(self):
        return self.node.state() != self.before

    def find(self, name):
        """Early on, it may have yet to start."""
        if self.moment != "end":
            wait_for(lambda: name in processes_of(self.node), name)
        return processes_of(self.node).get(name, [])

    def end_input(self):
        for process, _ in self.ranks:
            process.stdin.close()

    def run(self):
        verdict = Verdict(self.fault, self.moment, self.policy)
        self.before = self.node.state()
        with self.cleanup, self.node.powered():
            self.cleanup.callback(kill_all, self.node)
            script = FAULTS[self.fault](self)
            next(script)  # sets the scene
            start_s, start_j = time.monotonic(), self._energy_j()
            self.launch(1 if self.learning else self.random.randint(1, 3), self.out)
            self._await_moment()
            if self.moment == "tuned":  # a learner comes back to the node's own setting now and then
                wait_for(self.is_tuned, "a write")
            had_data = any(self.out.glob("nodes/*.json"))
            verdict.while_tuned = self.moment == "tuned" or self.is_tuned()
            verdict.landed = next(script)
            if self.moment != "end":
                time.sleep(self.random.uniform(0, 0.3))
            self.end_input()
            verdict.broken_job = self._judge_job()
            wait_for(lambda: not processes_of(self.node), "hpctune's processes to end")
            saved_j = UNTUNED_W * (time.monotonic() - start_s) - (self._energy_j() - start_j)
            verdict.landed &= next(script, True)  # clears the fault away
            verdict.node_changed = self._judge_node()
            verdict.unreadable = self._judge_data(had_data)
            if self.policy == "guarded" and not verdict.unreadable and any(self.out.glob("nodes/*.json")):
                self._judge_saving(verdict, saved_j)
        return verdict

    def _await_moment(self):
        if self.moment == "start":
            time.sleep(self.random.uniform(0, 0.5))
            return
        wait_for(self.is_tuned, "a write")
        if self.moment == "recorded":
            wait_for(lambda: any(self.out.glob("nodes/*.json")), "the first flush")
        time.sleep(self.random.uniform(0, 1.0) + COMPARING_S * (self.policy == "guarded"))
        if self.moment == "end":
            self.end_input()
            time.sleep(self.random.uniform(0, 0.3 if self.learning else 0.08))

    def _judge_job(self):
        faults, allowed = [], list(self.may_end_as)
        for process, status in self.ranks:
            ending = process.wait(90), process.stdout.read().decode()
            if ending == (status, "started\nresult\n"):
                continue
            if ending[0] in allowed and (ending[0] != 7 or ending[1] == "started\ncheckpoint\n"):
                allowed = allowed[allowed.index(ending[0]) + 1 :] + allowed[: allowed.index(ending[0])]
            else:
                faults.append(f"a rank ended with {ending}")
        return faults

    def _judge_node(self):
        failures = restore_node(self.node.roots).failures if self.needs_restore else []
        after = self.node.state()
        return failures + [path for path in self.before if after.get(path) != self.before[path]]

    def _energy_j(self):
        return sum(joules for _, joules, _, _ in self.node.counters.values())

    def _judge_saving(self, verdict, saved_j):
        """The steady job is as fast tuned as bare, so the overhead that hpctune charges itself is allowed."""
        report, (record,) = as_json("report", self.out), open_run(self.out).records()
        verdict.claimed = record.finished and report["saving"] is not None
        if verdict.claimed:
            truth = 100 * saved_j / (UNTUNED_W * record.runtime_s)
            low, high = report["saving"]["low"], report["saving"]["high"] + report["overhead_percent"]
            if not low - CLAIM_SLACK_PERCENT <= truth <= high + CLAIM_SLACK_PERCENT:
                verdict.wrong_saving = [f"{report['saving']} claimed, and {truth:.1f}% saved"]

    def _judge_data(self, had_data):
        if self.loses_data and not had_data and not any(self.out.glob("nodes/*.json")):
            return []
        try:
            records = check_data(self.out)
        except Exception as error:
            return [repr(error)]
        return [] if self.loses_data or all(record.finished for record in records) else ["not finished"]


# Each fault sets the scene, strikes and yields whether it hit, and then clears itself away.
# If only the outcome shows whether it hit, it yields that last.


def _kill_one(name, *, ends_rank=False, loses_data=False):
    def fault(trial):
        yield
        trial.may_end_as = [KILLED] * ends_rank
        trial.loses_data = loses_data or trial.moment == "start"  # perhaps before there was an agent
        pids = trial.find(name) if name else [process.pid for process, _ in trial.ranks]
        yield send(trial.random.sample(pids, min(len(pids), 1)), signal.SIGKILL)

    return fault


def _kill_helpers(trial):
    """The wrappers are all that is left."""
    trial.sampler = "auto"  # under ptrace, a watcher's child has its name, and must outlive it
    yield
    trial.loses_data = True
    pids = trial.find("hpctune-agent") + trial.find("hpctune-watcher") + trial.find("hpctune-signals")
    yield send(pids, signal.SIGSTOP, signal.SIGKILL)


def _kill_everything(trial):
    yield
    trial.may_end_as, trial.needs_restore, trial.loses_data = [KILLED] * 3, True, True
    yield kill_all(trial.node)


def _terminate(trial):
    """As Slurm does at the time limit. A program that has yet to set its handler dies of it."""
    yield
    trial.may_end_as = [7] * 3 + [-signal.SIGTERM] * 3 * (trial.moment in ("start", "end"))
    trial.loses_data = trial.moment == "start"
    pids = [process.pid for process, _ in trial.ranks]
    yield send(pids, signal.SIGCONT, signal.SIGTERM, signal.SIGTERM)


def _mount(trial, target, *options):
    subprocess.run(["mount", *options, target], check=True)
    trial.cleanup.callback(subprocess.run, ["umount", "--lazy", target], check=True)


def _fill_disk(trial):
    """Either the run folder's, or the one that holds the journal."""
    disk = trial.random.choice((trial.out.parent, trial.node.roots.run_dir))
    disk.mkdir(exist_ok=True)
    _mount(trial, disk, "-t", "tmpfs", "-o", "size=4m,mode=755", "tmpfs")
    yield
    trial.loses_data = disk == trial.out.parent or trial.moment == "start"
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    yield True


def _make_read_only(trial):
    (view := trial.folder / "view").mkdir()  # made beforehand: a mount with a writer cannot turn read-only
    _mount(trial, view, "--bind", "-o", "ro", trial.out.parent)
    yield
    trial.loses_data = True
    _mount(trial, trial.out.parent, "--bind", view)
    yield True


@contextlib.contextmanager
def _failing(paths):
    """Every access fails, as on a CPU that has gone offline."""
    for path in paths:
        path.rename(path.with_name("hidden"))
        path.mkdir()
    try:
        yield
    finally:
        for path in paths:
            path.rmdir()
            path.with_name("hidden").rename(path)


def _limits(trial):
    return sorted(trial.node.roots.cpu.glob("cpufreq/*/scaling_max_freq")) + sorted(
        trial.node.roots.cpu.glob("intel_uncore_frequency/*/max_freq_khz")
    )


def _fail_write(trial):
    """It passes before the job ends, so hpctune itself must restore."""
    yield
    with _failing(_limits(trial)):
        time.sleep(3 * COMPARING_S)
    yield True
    yield "cannot set" in (trial.folder / "stderr").read_text()


def _overrule(trial):
    """As a daemon does that keeps the limits where it wants them."""
    yield
    end_s = time.monotonic() + 4 * COMPARING_S
    while time.monotonic() < end_s:
        for path in _limits(trial):
            with path.open("r+b") as file:
                file.write(trial.before[str(path)][0] + b"\n")
        time.sleep(0.05)
    yield True


def _kill_meters(trial):
    """The files stop moving, while the node goes on using energy."""
    yield
    trial.node.is_metered = False
    time.sleep(3 * COMPARING_S)
    yield not trial.is_tuned()


def _fail_restore(trial):
    """It outlasts the run. Every other value must be back before the retry."""
    yield
    broken = trial.random.choice(_limits(trial))
    with _failing([broken]):
        yield True
        after = trial.node.state()
        others = [path for path in trial.before if Path(path).parent != broken.parent]
        trial.needs_restore = all(after[path] == trial.before[path] for path in others)


def _start_second_run(trial):
    yield
    trial.launch(1, trial.folder / "second")
    yield True


def _step_clock(trial):
    """Only for these processes, which see an /etc of their own that preloads the stand-in."""
    (etc := trial.folder / "etc").mkdir()
    (etc / "ld.so.preload").write_text(f"{trial.programs}/stepped_clock\n")
    (step := trial.folder / "step").write_bytes(bytes(8))
    trial.environ["CLOCK_STEP"] = str(step)
    overlay = f'/bin/mount -t overlay -o lowerdir={etc}:/etc overlay /etc && exec "$@"'
    trial.prefix = ["/usr/bin/unshare", "--mount", "/bin/sh", "-c", overlay, "sh"]
    yield
    with step.open("r+b") as file:
        file.write(trial.random.choice((-86400, -3600, 3600, 86400 * 400)).to_bytes(8, "little", signed=True))
    yield _is_preloaded(trial.find("hpctune-agent"))


def _is_preloaded(pids):
    try:
        return any("stepped_clock" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    except OSError:
        return False


FAULTS = {
    "kill a program": _kill_one("job", ends_rank=True),
    "kill a wrapper": _kill_one(None, ends_rank=True),
    "kill a watcher": _kill_one("hpctune-watcher"),
    "kill the agent": _kill_one("hpctune-agent", loses_data=True),
    "kill the agent and all watchers": _kill_helpers,
    "kill everything": _kill_everything,
    "send SIGTERM twice": _terminate,
    "fill a disk": _fill_disk,
    "make the run folder read-only": _make_read_only,
    "fail a write while tuning": _fail_write,
    "overrule the knobs": _overrule,
    "kill the meters": _kill_meters,
    "fail a write while restoring": _fail_restore,
    "start a second job": _start_second_run,
    "step the clock": _step_clock,
}
STOP_TUNING = ("fail a write while tuning", "overrule the knobs", "kill the meters")
NEED_MOUNTS = ("fill a disk", "make the run folder read-only", "step the clock")
