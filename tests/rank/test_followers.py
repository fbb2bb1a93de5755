"""Most ranks become their program from the start script, and follow an observed one."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import fake_node
from tests.support.faults import processes_of
from tests.support.jobs import INCLUDE, compile_c, records, run, wrap
from tests.support.slurm import wait_for

STATIC = "--policy", "static", "--core-mhz", 1500, "--uncore-mhz", 1800
pytestmark = pytest.mark.needs("gcc")


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    return compile_c(Path(__file__).with_name("kinds.c"), tmp_path_factory.mktemp("kinds"), f"-I{INCLUDE}")


class Step:
    """The ranks of one node, started one by one as srun would."""

    def __init__(self, node, folder, running):
        self.node, self.folder, self._running, self.ranks = node, folder, running, []
        self.before = node.state()

    def environment(self, rank):
        slurm = {"JOB_ID": 42, "STEP_ID": 0, "NTASKS": 2, "NNODES": 1, "LOCALID": rank, "PROCID": rank}
        return os.environ | self.node.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()}

    def start(self, *command, flags=STATIC, **variables):
        """Returns once the program has printed its first line."""
        rank, cpus = len(self.ranks), sorted(os.sched_getaffinity(0))
        process = subprocess.Popen(
            [*wrap(self.folder, *flags), *command],
            env=self.environment(rank) | variables,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            preexec_fn=lambda: os.sched_setaffinity(0, [cpus[rank % len(cpus)]]),
        )
        self.ranks.append(self._running.enter_context(process))
        self._running.callback(process.kill)
        process.stdout.readline()
        return process

    def record(self):
        return next(iter(records(self.folder)), None) if any(self.folder.glob("nodes/*.json")) else None

    def end(self):
        for process in self.ranks:
            process.stdin.close()
        statuses = [(process.stdout.read(), process.wait())[1] for process in self.ranks]
        wait_for(lambda: not processes_of(self.node), "hpctune's processes to end")
        assert self.node.state() == self.before
        return statuses


@pytest.fixture
def step(tmp_path):
    with contextlib.ExitStack() as running:
        node = running.enter_context(fake_node.small(tmp_path / "node", cpus=os.cpu_count()).powered())
        yield Step(node, tmp_path / "r", running)


def name_of(process):
    return Path(f"/proc/{process.pid}/comm").read_text().strip()


def test_a_follower_is_its_program_gets_the_setting_and_is_visited(step, kinds):
    leader, follower = step.start(kinds), step.start(kinds)
    assert (name_of(leader), name_of(follower)) == ("python", "kinds")
    variables = Path(f"/proc/{leader.pid}/environ").read_text()
    claim = Path(re.search("_HPCTUNE_CLAIM=([^\0]+)", variables)[1])
    assert claim.exists()
    cpu = min(os.sched_getaffinity(follower.pid))
    wait_for(lambda: step.node.core_cap(cpu) == 1_500_000, "the follower's setting")
    wait_for(lambda: step.record() and step.record().observed_ranks == [0, 1], "a visit")
    assert len(processes_of(step.node)["hpctune-watcher"]) == 1
    assert step.end() == [0, 0]
    assert (step.record().ranks, step.record().finished) == ([0, 1], True)
    assert not list(claim.parent.glob(f"{claim.name}*"))


@pytest.mark.parametrize(
    ("flags", "variables", "config", "follows"),
    [
        (["--observe", "all"], {}, "", False),
        (["--policy=paper"], {}, "", False),
        ([], {"HPCTUNE_OBSERVE": "ALL"}, "", False),
        ([], {}, "[run]\nPolicy = 'Paper'", False),
        ([], {}, 'observe = "all"', False),
        ([], {}, '# observe = "all"\npolicy = "monitor" # or "paper"', True),
        (["--observe", "1"], {"HPCTUNE_OBSERVE": "all"}, 'policy = "paper"', True),
    ],
)
def test_who_is_observed_follows_the_options_wherever_they_are_set(step, flags, variables, config, follows):
    Path(os.environ["HPCTUNE_SITE_CONFIG"]).write_text(config)
    _, second = (step.start("sh", "-c", "echo; read line", flags=flags, **variables) for _ in range(2))
    assert name_of(second) == ("sh" if follows else "python")
    step.end()
    assert step.record().ranks == [0, 1]


@pytest.mark.parametrize(("name", "found"), [("app", b"here"), ("echo", b"on the path")])
def test_a_bare_name_is_sought_on_the_path_and_then_here(step, tmp_path, monkeypatch, name, found):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text("echo; echo here; read line")
    Path(name).chmod(0o755)
    ranks = [step.start(name, "\non the path") for _ in range(2)]
    assert [rank.stdout.readline().strip() for rank in ranks] == [found] * 2
    step.end()


def test_each_command_has_an_observed_rank(step):
    ranks = [step.start("sh", "-c", f"echo {word}; read line") for word in "abab"]
    assert list(map(name_of, ranks)) == ["python", "python", "sh", "sh"]
    step.end()
    assert step.record().ranks == [0, 1, 2, 3]


@pytest.mark.parametrize(("kind", "function"), [("other", "other_step"), ("marked", ""), ("binary", "")])
def test_a_follower_that_differs_gets_a_watcher_of_its_own(step, kinds, tmp_path, kind, function):
    copy = shutil.copy(kinds, tmp_path / "copy")
    for each, program in ("usual", kinds), (kind, copy if kind == "binary" else kinds):
        step.start("sh", "-c", 'exec "$PROGRAM"', KIND=each, PROGRAM=str(program))
    wait_for(step.record, "the agent, which bears its watcher's name until it has started")
    wait_for(lambda: len(processes_of(step.node)["hpctune-watcher"]) == 2, "a second watcher")
    wait_for(lambda: step.record().observed_ranks == [0, 1], "its first samples")
    if kind == "marked":
        wait_for(lambda: any("progress" in (r.work_unit or "") for r in step.record().regions), "its marks")
    assert step.end() == [0, 0]
    assert step.record().finished and step.record().observed_ranks == [0, 1]
    assert not function or function in {stack.path[-1] for stack in step.record().stacks}


@pytest.mark.long  # On a busy machine, noise hides what the lower clock saves.
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_follower_that_mostly_waits_gets_a_lower_clock(step, kinds):
    flags = "--max-slowdown", 100, "--tune", "core"
    busy, waiting = (
        min(os.sched_getaffinity(step.start(kinds, flags=flags, KIND=kind).pid))
        for kind in ("usual", "waiting")
    )
    wait_for(lambda: step.node.core_cap(waiting) < step.node.core_cap(busy) - 200_000, "a lower clock")
    step.end()


@pytest.mark.parametrize("status", [0, 3])
def test_a_wrapper_that_ends_first_restores_the_node_and_leaves_it_measured(step, kinds, status):
    leader, follower = (step.start(kinds, STATUS=str(status)) for _ in range(2))
    wait_for(lambda: step.node.state() != step.before, "the setting")
    leader.stdin.close()
    assert leader.wait() == status and follower.poll() is None
    assert (b"--observe all" in leader.stderr.read()) == (status == 0)
    wait_for(lambda: step.node.state() == step.before, "the restore")
    step.end()
    assert (step.record().finished, step.record().exit_status or 0) == (True, status)


def test_a_mistyped_flag_cannot_leave_other_ranks_waiting(step):
    result = run("hpctune", "run", "--max-slowdown", "lots", "--", "echo", "ran", env=step.environment(0))
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "--max-slowdown cannot be 'lots'" in result.stderr
