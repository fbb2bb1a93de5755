"""The shipped hooks, installed under a prefix as the administrator's guide says, and an ordinary user."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from hpctune.hardware.roots import user_dirs
from tests.support import fake_node
from tests.support.slurm import NODES, cluster, wait_for

NOBODY = 65534
AS_NOBODY = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": "/"}
HPCTUNE = Path(sys.executable).with_name("hpctune")


@contextmanager
def public_folder():
    """Unlike pytest's own, other users can enter it."""
    with tempfile.TemporaryDirectory(prefix="ht") as name:
        Path(name).chmod(0o755)
        yield Path(name).resolve()


def install(prefix):
    """Returns the folder of the scripts."""
    (prefix / "bin").mkdir(parents=True)
    (prefix / "bin/hpctune").symlink_to(HPCTUNE)
    return Path(shutil.copytree(Path(__file__).parents[2] / "slurm", prefix / "share/hpctune/slurm"))


def need_nobody():
    try:
        subprocess.run([sys.executable, "-I", "-c", "import hpctune.store.journal"], check=True, **AS_NOBODY)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("other users cannot read this Python or this checkout")


class HookedCluster:
    """Two real Slurm nodes with the shipped hooks, each with a fake tree of its own."""

    def __init__(self, slurm, folder, nodes):
        self.slurm, self.nodes, self.work = slurm, nodes, folder / "work"
        self.before = self.states()
        self.configure("")

    def configure(self, line):
        (self.work.parent / "site.toml").write_text(f"[site]\nlend_energy = true\n{line}\n")

    def states(self):
        return [node.state() for node in self.nodes.values()]

    def start(self, *command):
        """As an ordinary user, in a folder that this user can write to."""
        environ = {"PATH": os.environ["PATH"], "SLURM_CONF": self.slurm.environment["SLURM_CONF"]}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = AS_NOBODY | {"cwd": self.work, "env": environ | {"HOME": str(self.work)}, "text": True}
        return subprocess.Popen(list(map(str, command)), **pipes, **options)

    def job_id(self):
        return wait_for(lambda: self.slurm.run("squeue", "-h", "-o", "%A").stdout.strip(), "the job")

    def wait_until_tuned(self):
        wait_for(
            lambda: all(node.uncore_cap() < 2400000 for node in self.nodes.values()), "both nodes to tune"
        )

    def assert_as_before(self):
        self.slurm.wait_until_idle()
        assert self.states() == self.before
        assert self.slurm.run("sinfo", "-h", "-o", "%t %D").stdout.split() == ["idle", "2"]


@contextmanager
def hooked_cluster(settings=(), cpus=None, threads=1, variables=(), **options):
    need_nobody()
    with public_folder() as folder, ExitStack() as stack:
        scripts = install(folder / "prefix")
        cpus = cpus or len(os.sched_getaffinity(0))
        nodes = {name: fake_node.small(folder / name, cpus).cpus(cpus, threads=threads) for name in NODES}
        (folder / "work").mkdir()
        os.chown(folder / "work", NOBODY, NOBODY)
        # The nodes share a machine, so each hook and task is first told which tree is its node's.
        exports = [
            f"export {name}={folder}/$SLURMD_NODENAME/{Path(path).name}"
            for name, path in nodes["n1"].environ.items()
        ]
        exports.append(f"export HPCTUNE_SITE_CONFIG={folder}/site.toml")
        exports += [f"export {name}={value}" for name, value in dict(variables).items()]
        bodies = {
            "Prolog": [*exports, f"exec {scripts}/prolog.sh"],
            "Epilog": [*exports, f"exec {scripts}/epilog.sh"],
            "TaskProlog": [f"echo {line}" for line in exports],
        }
        for name, lines in bodies.items():
            (folder / name).write_text("\n".join(["#!/bin/sh", *lines, ""]))
            (folder / name).chmod(0o755)
        for node in nodes.values():
            stack.enter_context(node.powered())
            stack.callback(forget_nobody, node)
        slurm = stack.enter_context(
            cluster({name: folder / name for name in bodies} | dict(settings), **options)
        )
        yield HookedCluster(slurm, folder, nodes)


def forget_nobody(node):
    """An ordinary user's state lies outside the fake node."""
    for state in user_dirs(node.roots, NOBODY):
        shutil.rmtree(state, ignore_errors=True)
        for public_journal in state.parent.glob(f"{state.name}.*"):
            public_journal.unlink()


@contextmanager
def production_settings():
    """Task affinity, and cgroup tracking where that needs no systemd: slurm.conf's keys and cgroup.conf."""
    freezer = Path("/sys/fs/cgroup/freezer")
    settings = {"TaskPlugin": "task/affinity"}
    if not os.access(freezer / "tasks", os.W_OK):
        yield settings, "CgroupPlugin=cgroup/v1"
        return
    # Slurm gets a mount point of its own, below which lies one new cgroup.
    own = Path(tempfile.mkdtemp(prefix="hpctune-test", dir=freezer))
    try:
        with public_folder() as folder:
            (folder / "freezer").symlink_to(own)
            settings |= {"ProctrackType": "proctrack/cgroup", "PrologFlags": "Contain"}
            yield settings, f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}"
    finally:
        for cgroup, _, _ in os.walk(own, topdown=False):
            os.rmdir(cgroup)
