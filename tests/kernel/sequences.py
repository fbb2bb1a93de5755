"""Seeded lives of a node: jobs between the hooks, while caps and a CPU come and go."""

import contextlib
import io
import os
import random
from unittest import mock

from hpctune.hardware import files
from hpctune.hardware.session.acquisition import take_knobs
from hpctune.model.errors import HpctuneError
from hpctune.model.settings import Setting
from hpctune.privileged import run_hook
from tests.kernel.nodes import NOBODY, STEPS_KHZ, RealNode

JOBS = 3


def hook(node, name, settings=""):
    """The real one, in this process. Gives its log."""
    site = node.roots.run_dir.parent / "site.toml"
    site.write_text(f"[site]\nlend_energy = true\n{settings}")
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": str(NOBODY), "SLURM_JOB_OVERSUBSCRIBE": "NO"}
    environ = node.roots.to_environ() | slurm | {"HPCTUNE_SITE_CONFIG": str(site)}
    with mock.patch.dict(os.environ, environ), contextlib.redirect_stderr(io.StringIO()) as log:
        assert run_hook(name) == 0
    assert "failed:" not in log.getvalue(), log.getvalue()
    return log.getvalue()


class Life:
    def __init__(self, node, seed):
        self.node, self.random, self.story = node, random.Random(seed), []

    def weather(self):
        if (luck := self.random.random()) < 0.35:
            self.story.append(f"cap {(khz := self.random.choice((0, 0, 1_400_000, 1_800_000, 2_600_000)))}")
            self.node.cap(khz)
        elif luck < 0.5:
            self.story.append(f"online {(online := self.random.random() < 0.5)}")
            self.node.plug(online)

    def tune(self):
        try:
            held = take_knobs(self.node.roots, "7", lambda notice: None)
        except HpctuneError:
            return None
        for _ in range(3):
            held.apply(
                Setting(core=self.random.choice(STEPS_KHZ) // 1000, uncore=self.random.randint(8, 24) * 100)
            )
        return held

    def write_by_hand(self):
        for path in (self.node.limit(cpu, end) for cpu in (0, 1) for end in ("min", "max")):
            with contextlib.suppress(OSError):
                files.write_number(path, self.random.choice(STEPS_KHZ))

    def job(self, kind):
        node = self.node
        self.weather()
        self.story.append(hook(node, "prolog"))
        self.weather()
        self.story.append(kind)
        if kind == "tuned":
            with node.as_user():
                held = self.tune()
            self.weather()
            with node.as_user():
                if held:
                    held.restore()
        elif kind != "bare":
            node.run_and_kill(self.tune if kind == "killed" else self.write_by_hand)
        self.weather()
        self.story.append(hook(node, "epilog"))


def live(node, seed, kinds=("bare", "tuned", "killed", "by hand")):
    """Whether the node is as before once caps are lifted and CPUs back; and after one more job's hooks."""
    life = Life(node, seed)
    node.reset()
    lowest, highest = life.random.choice((0, 0, 1_600_000)), life.random.choice((None, None, 2_200_000))
    for cpu in (0, 1):
        files.write_number(node.limit(cpu, "min"), lowest)
        if highest:
            files.write_number(node.limit(cpu), highest)
    node.settle()
    before = node.state()
    for _ in range(JOBS):
        life.job(life.random.choice(kinds))
    node.cap(0)
    node.plug(True)
    at_once = node.state() == before
    hook(node, "prolog")
    hook(node, "epilog")
    return at_once, node.state() == before, [f"{seed}: {before[0]} to {node.state()[0]}", *life.story]


def live_on_the_real_kernel(seed, *kinds):
    return live(RealNode(), seed, *kinds)
