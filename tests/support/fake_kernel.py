"""Stands in for the system calls on a fake node's files, and clamps, delays and refuses as Linux does.

The rules are those of drivers/cpufreq/cpufreq.c, the intel_uncore_frequency drivers, arch/x86/kernel/msr.c
and msr-safe. tests/kernel holds the first two against the real kernel. Other files are read from the tree.
"""

import errno
import os
import time
from pathlib import Path

from hpctune.hardware import files
from tests.support.fake_node import CPU, UNCORE

UNLIMITED = 2**31 - 1


def _error(number):
    return OSError(number, os.strerror(number))


class Policy:
    """A write is a request. A work item applies it later, within the hardware's range and any throttle."""

    def __init__(self, folder):
        def number(name):
            return int((folder / name).read_text())

        table = folder / "scaling_available_frequencies"
        self.table = sorted(map(int, table.read_text().split())) if table.exists() else []
        self.lowest, self.highest = number("cpuinfo_min_freq"), number("cpuinfo_max_freq")
        self.request = {"min": number("scaling_min_freq"), "max": number("scaling_max_freq")}
        if self.request["max"] == max(self.table, default=self.highest):
            self.request["max"] = UNLIMITED
        self.throttle = UNLIMITED
        self.offline = False
        self.obeys = True
        self.turbo_from = UNLIMITED  # a limit above this counts as none
        self.due_s = None
        self.apply()

    def apply(self):
        top = max(min(self.request["max"], self.throttle, self.highest), self.lowest)
        top = self.highest if top > self.turbo_from else top
        bottom = max(self.request["min"], self.lowest)
        if self.table:
            if not any(min(bottom, top) <= khz <= top for khz in self.table):
                top = min((khz for khz in self.table if khz > top), default=top)
            top = max(khz for khz in self.table if khz <= top)
            bottom = min((khz for khz in self.table if khz >= bottom), default=top)
        self.limit = {"max": top, "min": min(bottom, top)}
        self.due_s = None


class Instinct:
    """As aldebaran_ppt.c: commands are staged until `c`, and what is staged outlasts everything."""

    def __init__(self, lowest=500, highest=1700):
        self.whole, self.range, self.staged, self.level = (lowest, highest), (lowest, highest), [0, 0], "auto"
        self.is_resetting = False

    def read(self, name):
        if self.is_resetting:
            raise _error(errno.EPERM)
        return self.level if name.startswith("power") else "OD_SCLK:\n0: {}Mhz\n1: {}Mhz".format(*self.range)

    def write(self, name, text):
        self.read(name)
        if name.startswith("power"):
            self.level, self.range = text, self.whole if text == "auto" else self.range
            return
        match text.split() if self.level == "manual" else []:
            case ["s", end, mhz] if self.whole[0] <= int(mhz) <= self.whole[1]:
                self.staged[int(end)] = int(mhz)
            case ["r"]:
                self.range = self.whole
            case ["c"] if (self.staged[0] or self.range[0]) < (self.staged[1] or self.range[1]):
                self.range = self.staged[0] or self.range[0], self.staged[1] or self.range[1]
            case _:
                raise _error(errno.EINVAL)


class FakeKernel:
    def __init__(self, node, monkeypatch, *, root=True, delay_s=0.01, before_qos=False, clock=time.monotonic):
        self.node, self.root, self.delay_s, self.before_qos, self.clock = (
            node,
            root,
            delay_s,
            before_qos,
            clock,
        )
        self.policies = {
            int(folder.name[6:]): Policy(folder) for folder in node.path(f"{CPU}/cpufreq").glob("policy*")
        }
        self.gpus = {path.parent: Instinct() for path in node.roots.sysfs.glob("bus/pci/devices/*/pp_od_*")}
        self.granted = set()  # files that the unprivileged user owns
        self.failing = {}  # file -> errno of a write
        self.registers = {}  # (cpu, register) -> value; others come from the tree
        self.allow_list = {0x620: 0x7F7F, 0x621: 0, 0x606: 0, 0x611: 0, 0x619: 0}
        self.lockdown = False
        self.writes = []
        self.crossed_limits = False  # an uncore minimum was above its maximum at some moment
        self.uncore_floor_khz = 0  # as after a write to a TPMI package's minimum
        self._package_bounds = None
        self._open = {}
        monkeypatch.setattr(files, "os", self)

    def __getattr__(self, name):
        return getattr(os, name)

    def settle(self):
        for policy in self.policies.values():
            policy.apply()

    def limits(self, number):
        self.settle()
        return self.policies[number].limit["min"], self.policies[number].limit["max"]

    def core_khz(self, cpu):
        """A core follows its faster thread."""
        siblings = self.node.get(f"{CPU}/cpu{cpu}/topology/thread_siblings_list").split(",")
        policies = [self._policy(self.node.path(f"{CPU}/cpu{one}/cpufreq/x").resolve()) for one in siblings]
        return max(policy.limit["max"] if policy.obeys else policy.highest for policy in policies)

    def grant(self, *patterns):
        for pattern in patterns:
            self.granted |= {path.resolve() for path in self.node.roots.sysfs.parent.glob(pattern)}

    def open(self, path, flags):
        assert not flags & (os.O_CREAT | os.O_TRUNC)
        path = Path(path).resolve()
        if not self.root and path.exists():
            hidden = path.name in ("energy_uj", "package_id", "current_freq_khz", "msr", "msr_safe")
            if path not in self.granted and (hidden or flags & os.O_ACCMODE != os.O_RDONLY):
                raise _error(errno.EACCES)
            if path.name == "msr":
                raise _error(errno.EPERM)  # no CAP_SYS_RAWIO
        descriptor = os.open(path, flags)
        self._open[descriptor] = path
        return descriptor

    def pread(self, descriptor, size, offset):
        path = self._open[descriptor]
        if path.name.startswith("msr"):
            return self._register(path, size, offset).to_bytes(8, "little")
        assert offset == 0
        if path.parent in self.gpus and path.name.startswith(("pp_od", "power_dpm")):
            return f"{self.gpus[path.parent].read(path.name)}\n".encode()
        if (policy := self._policy(path)) and path.name in ("scaling_min_freq", "scaling_max_freq"):
            return b"%d\n" % policy.limit[path.name[8:11]]
        if policy and path.name == "scaling_cur_freq":
            return b"%d\n" % (self.core_khz(int(path.parent.name[6:])) - 1234)
        if path.name == "current_freq_khz":
            return path.with_name("max_freq_khz").read_bytes()
        return os.pread(descriptor, size, offset)

    def pwrite(self, descriptor, data, offset):
        path = self._open[descriptor]
        self.writes.append(path)
        if path in self.failing:
            raise _error(self.failing[path])
        if path.name.startswith("msr"):
            self._write_register(path, data, offset)
            return 8
        assert offset == 0 and data.endswith(b"\n") and data.count(b"\n") == 1
        if path.parent in self.gpus:
            self.gpus[path.parent].write(path.name, data.decode().strip())
            return len(data)
        if not data.strip().isdigit():
            raise _error(errno.EINVAL)
        khz = int(data)
        if policy := self._policy(path):
            self._write_policy(policy, path.name, khz)
        elif path.parent.parent == self.node.path(UNCORE):
            self._write_uncore(path, khz)
        else:
            path.write_bytes(data)
        return len(data)

    def _policy(self, path):
        if not path.parent.name.startswith("policy"):
            return None
        policy = self.policies[int(path.parent.name[6:])]
        if policy.offline:
            raise _error(errno.EBUSY)
        if policy.due_s is not None and self.clock() >= policy.due_s:
            policy.apply()
        return policy

    def _write_policy(self, policy, name, khz):
        assert name in ("scaling_min_freq", "scaling_max_freq"), "only the limits work with every driver"
        request = policy.request | {name[8:11]: khz}
        if self.before_qos and request["min"] > request["max"]:
            raise _error(errno.EINVAL)
        policy.request = request
        policy.due_s = policy.due_s or self.clock() + (0 if self.before_qos else self.delay_s)

    def _write_uncore(self, path, khz):
        khz -= khz % 100000
        if not 0 < khz <= 12700000 or (path.name.startswith("min") and khz < self.uncore_floor_khz):
            raise _error(errno.EINVAL)
        clusters = list(path.parent.parent.glob("uncore*"))
        targets = [path]
        if clusters and path.parent.name.startswith("package"):
            targets += [cluster / path.name for cluster in clusters]
            self._package_bounds = path.parent
        elif self._package_bounds and khz > int((self._package_bounds / "max_freq_khz").read_text()):
            raise _error(errno.EINVAL)
        for target in targets:
            target.write_text(f"{khz}\n")
        lowest, highest = (int(path.with_name(f"{end}_freq_khz").read_text()) for end in ("min", "max"))
        self.crossed_limits |= lowest > highest

    def _register(self, path, size, register):
        assert size == 8, "a longer transfer repeats the same register"
        if path.name == "msr_safe" and register not in self.allow_list:
            raise _error(errno.EACCES)
        key = int(path.parent.name), register
        if key not in self.registers and register == 0x620 and path.stat().st_size:
            self.registers[key] = int.from_bytes(path.read_bytes()[register : register + 8], "little")
        if key not in self.registers:
            raise _error(errno.EIO)
        return self.registers[key]

    def _write_register(self, path, data, register):
        old = self._register(path, len(data), register)
        mask = self.allow_list[register] if path.name == "msr_safe" else -1
        if not mask:
            raise _error(errno.EACCES)
        if self.lockdown and path.name == "msr":
            raise _error(errno.EPERM)
        self.registers[int(path.parent.name), register] = old & ~mask | int.from_bytes(data, "little") & mask
