"""One node in two makes, the real kernel's and the quick fake's, with the same handles."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

from hpctune.hardware import files
from hpctune.hardware.roots import Roots, user_dirs
from tests.support.fake_node import CPU, FakeNode

NOBODY = 65534
STEPS_KHZ = range(800_000, 3_000_001, 200_000)
DRIVER = Path("/sys/module/test_node/parameters")


class Node:
    def limit(self, cpu, end="max"):
        return self.roots.cpu / f"cpufreq/policy{cpu}/scaling_{end}_freq"

    def uncore(self, name):
        (path,) = self.roots.cpu.glob(f"intel_uncore_frequency/*/{name}_freq_khz")
        return path

    @property
    def counter(self):
        return self.roots.sysfs / "class/powercap/intel-rapl:0/energy_uj"

    def limits(self, cpu):
        self.settle()
        return [files.read_number(self.limit(cpu, end)) for end in ("min", "max")]

    def state(self):
        """Requests, as far as they make a difference; the uncore's limits; owners and modes."""
        paths = [self.limit(cpu, end) for cpu in (0, 1) for end in ("min", "max")]
        paths += [self.counter, *map(self.uncore, ("min", "max", "current"))]
        return (
            [[min(max(khz, STEPS_KHZ[0]), STEPS_KHZ[-1]) for khz in pair] for pair in self.requests()],
            [files.read_number(self.uncore(end)) for end in ("min", "max")],
            [(status.st_uid, status.st_gid, status.st_mode) for status in map(os.stat, paths)],
        )

    def reset(self):
        """As a reboot would."""
        self.cap(0)
        self.uncore_floor(0)
        self.plug(True)
        for cpu in (0, 1):
            files.write_number(self.limit(cpu, "min"), 0)
            files.write_number(self.limit(cpu), 2**31 - 1)
        files.write_number(self.uncore("min"), 1_200_000)
        files.write_number(self.uncore("max"), 2_400_000)
        for folder in (self.roots.run_dir, *user_dirs(self.roots, NOBODY)):
            shutil.rmtree(folder, ignore_errors=True)
        self.settle()


class RealNode(Node):
    """Only in the guest."""

    roots = Roots(Path("/sys"), Path("/dev"), Path("/run/hpctune"))

    def settle(self):
        time.sleep(0.05)

    def cap(self, khz):
        (DRIVER / "firmware_cap_khz").write_text(str(khz))
        self.settle()

    def uncore_floor(self, khz):
        (DRIVER / "uncore_floor_khz").write_text(str(khz))

    def plug(self, online):
        (self.roots.cpu / "cpu1/online").write_text(str(int(online)))

    def requests(self):
        return [list(map(int, line.split())) for line in (DRIVER / "requests").read_text().splitlines()]

    @contextlib.contextmanager
    def as_user(self):
        os.seteuid(NOBODY)
        try:
            yield
        finally:
            os.seteuid(0)

    def run_and_kill(self, work):
        if (pid := os.fork()) == 0:
            try:
                os.setuid(NOBODY)
                work()
                os.kill(os.getpid(), signal.SIGKILL)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL


class QuickNode(Node):
    def __init__(self, folder, monkeypatch):
        from tests.support.fake_kernel import FakeKernel

        self.tree = FakeNode(folder).cpus(2).rapl("0", "package-0", 100)
        self.tree.policies((0, 1), STEPS_KHZ[0], STEPS_KHZ[-1], "test-node", "performance", STEPS_KHZ)
        self.tree.uncore(lowest=1_200_000, highest=2_400_000, current_freq_khz=2_400_000)
        self.roots, self.kernel = self.tree.roots, FakeKernel(self.tree, monkeypatch, delay_s=0.001)
        self.uncore("current").chmod(0o400)

    def settle(self):
        self.kernel.settle()

    def cap(self, khz):
        for policy in self.kernel.policies.values():
            policy.throttle = khz or 2**31 - 1
        self.settle()

    def uncore_floor(self, khz):
        self.kernel.uncore_floor_khz = khz

    def plug(self, online):
        self.kernel.policies[1].offline = not online
        self.tree.put(CPU, online="0-1" if online else "0")

    def requests(self):
        return [
            [policy.request["min"], policy.request["max"]]
            for _, policy in sorted(self.kernel.policies.items())
        ]

    @contextlib.contextmanager
    def as_user(self):
        self.kernel.root = False
        self.kernel.granted = {path for path in self.roots.sysfs.rglob("*_*") if path.stat().st_uid == NOBODY}
        try:
            yield
        finally:
            self.kernel.root = True

    def run_and_kill(self, work):
        """The fake lives in this process, so only the run's locks go, and its journal as a user's would."""
        with self.as_user():
            held = work()
        if held:
            held._journal.close(is_restored=False)
