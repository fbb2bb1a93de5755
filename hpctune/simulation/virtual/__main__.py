"""The virtual node's process. It runs until its standard input closes, then prints its account."""

import os
import select
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hpctune.config.virtual_profile import DEFAULT_SHARE, Profile
from hpctune.model.settings import Setting
from hpctune.protocol.tap import Running
from hpctune.simulation import gpu_model, node_model
from hpctune.simulation.virtual.files import Registers, counters_of
from hpctune.simulation.virtual.gpus import Gpus
from hpctune.simulation.virtual.load import Load
from hpctune.store.records import VirtualAccount

STEP_S = 0.005  # between updates of the counters
# Real clocks slow all ranks at once. Delays at different instants would add up for ranks that wait for each
# other, so all virtual nodes of a machine start theirs at the multiples of this period.
DELAY_PERIOD_S = 4 * STEP_S


@dataclass
class _LoadedRank:
    load: Load
    memory_share: float = DEFAULT_SHARE
    taken_s: float = 0.0


class Hardware:
    """The job's ranks stand for all the node's cores, in equal parts."""

    def __init__(self, sysfs: Path, profile: Profile) -> None:
        self._sysfs = sysfs
        self._registers = Registers(sysfs)
        self._gpus = Gpus(self._registers) if self._registers.has_gpus else None
        self._profile = profile
        self._ranks: dict[int, _LoadedRank] = {}
        self._time_s = self._package_j = self._dram_j = 0.0
        self._untuned_s = self._untuned_j = 0.0  # means over the ranks

    def hear(self, running: Running) -> None:
        if running.rank not in self._ranks:
            self._ranks[running.rank] = _LoadedRank(Load(counters_of(self._sysfs, running.rank)))
        rank = self._ranks[running.rank]
        rank.load.follow(running.pid, running.tid)
        rank.memory_share = self._profile.memory_share(running.path)

    def advance(self, step_s: float) -> None:
        self._time_s += step_s
        gpu_mhz = self._gpus.clock_mhz(self._time_s) if self._gpus else None
        slowdown = gpu_model.slowdown if self._gpus else node_model.slowdown
        if not self._ranks:  # A program that has not been sampled yet is taken to be starting up.
            self._add(self._registers.setting(0), DEFAULT_SHARE, False, step_s, step_s)
        for rank in self._ranks.values():
            load = rank.load
            setting = Setting(self._registers.setting(load.cpu), gpu=gpu_mhz)
            load.charge(slowdown(setting, rank.memory_share))
            before_s, rank.taken_s = rank.taken_s, load.taken_s
            taken_s = rank.taken_s - before_s
            part = 1 / len(self._ranks)
            self._add(setting, rank.memory_share, load.busy, step_s * part, (step_s - taken_s) * part)
        self._registers.show_energy(self._package_j, self._dram_j)
        if self._gpus:
            self._gpus.show(self._time_s)

    def delay_ranks(self) -> None:
        for rank in self._ranks.values():
            rank.load.delay()

    def account(self) -> VirtualAccount:
        """The rank that lost least is taken to be the one that the others wait for."""
        untuned_s = self._time_s - min((rank.taken_s for rank in self._ranks.values()), default=0.0)
        untuned_j = untuned_s * self._untuned_j / self._untuned_s
        energy_j = self._package_j + self._dram_j + (self._gpus.energy_j if self._gpus else 0.0)
        return VirtualAccount(self._time_s, energy_j, untuned_s, untuned_j, node_model.UNMETERED_W)

    def _add(
        self, setting: Setting, memory_share: float, busy: bool, time_s: float, untuned_s: float
    ) -> None:
        power, own = (
            gpu_model.host_power(each, busy) if self._gpus else node_model.power(each, memory_share, busy)
            for each in (setting, Setting())
        )
        self._package_j += power.package_w * time_s
        self._dram_j += power.dram_w * time_s
        self._untuned_s += untuned_s
        self._untuned_j += sum(own) * untuned_s
        if self._gpus:
            self._gpus.spend(gpu_model.gpu_w(setting, busy), time_s, tuned=True)
            self._untuned_j += self._gpus.spend(gpu_model.gpu_w(Setting(), busy), untuned_s, tuned=False)


def main(sysfs: str, tap_address: str, profile: str) -> None:
    Path("/proc/self/comm").write_text("hpctune-virtual")
    hardware = Hardware(Path(sysfs), Profile(profile))
    tap = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    Path(tap_address).unlink(missing_ok=True)
    tap.bind(tap_address)
    os.write(1, b"\n")  # This tells the owner that the node is ready.
    last_s, ready = time.monotonic(), []
    while sys.stdin not in ready:
        ready = select.select([sys.stdin, tap], [], [], STEP_S - time.monotonic() % STEP_S)[0]
        now_s = time.monotonic()
        hardware.advance(now_s - last_s)
        if now_s // DELAY_PERIOD_S > last_s // DELAY_PERIOD_S:
            hardware.delay_ranks()
        last_s = now_s
        if tap in ready:
            hardware.hear(msgspec.json.decode(tap.recv(1 << 18), type=Running))
            hardware.advance(0)
    os.write(1, msgspec.json.encode(hardware.account()))


if __name__ == "__main__":
    main(*sys.argv[1:])
