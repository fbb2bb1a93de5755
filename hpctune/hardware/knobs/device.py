"""A device clock as a knob: moved through the root setter, or by root itself where there are no hooks."""

import os
from dataclasses import dataclass
from pathlib import Path

from hpctune.config.site import read_site
from hpctune.hardware import allocation, devices
from hpctune.hardware.devices import nvidia
from hpctune.hardware.devices.link import SetterLink, socket_path
from hpctune.hardware.devices.mover import Mover
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.roots import Roots
from hpctune.store.journal import DeviceClock, Saved

READ_LIMIT_S = 0.05
HSMP_SWITCH_S = 0.02
SLURM_SETS = "Slurm sets this step's GPU clocks, so they are left alone: leave out --gpu-freq."

_links: dict[str, SetterLink] = {}  # The setter serves one client, so all axes share the link of their grant.
_peers: dict[str, list["DeviceKnob"]] = {}


@dataclass(kw_only=True, eq=False)
class DeviceKnob(Knob):
    clock: DeviceClock
    place: int  # in the mover's list
    mover: Mover | SetterLink
    peers: list["DeviceKnob"]  # all that have this mover, and are held
    root_may_move: bool  # by itself, with no setter
    is_reading: bool = False

    def saved(self) -> list[Saved]:
        """The setter needs no journal: it resets when its client is gone."""
        return [Saved(str(self.max_path), 0, device=self.clock)] if isinstance(self.mover, Mover) else []

    def is_writable(self) -> bool:
        if isinstance(self.mover, Mover):
            return self.root_may_move and os.geteuid() == 0
        return os.access(self.max_path, os.W_OK)

    def prepare(self) -> None:
        if isinstance(self.mover, SetterLink):
            self.mover.open()
        self.peers.append(self)

    def move(self, cap_khz: int) -> None:
        if isinstance(self.mover, Mover):
            self.before_write(self.max_path, cap_khz)
        self.mover.request(self.place, self.steps_khz.index(cap_khz))
        self.cap_khz = cap_khz

    def settle(self) -> None:
        self._raise(self.mover.settle())

    def let_go(self) -> list[str]:
        if self not in self.peers:
            return []
        self.peers.remove(self)
        try:
            if self.cap_khz != self.own_max_khz:
                self.move(self.own_max_khz)
            if not self.peers:
                _links.clear()
                self._raise(self.mover.reset())
        except OSError as error:
            return [f"cannot reset the {self.clock.axis} clock of {self.name} ({error.strerror})"]
        return []

    def read_cap_khz(self) -> int | None:
        """No limit can be read back, but a call that has failed is known."""
        self._raise(self.mover.failure())
        return None

    def read_speed_khz(self) -> int | None:
        if self.clock.axis != "gpu" or self.is_reading:  # If it is reading, an earlier call still hangs.
            return None

        def read() -> int:
            try:
                return 1000 * nvidia.delivered_mhz(self.name)
            finally:
                self.is_reading = False

        self.is_reading = True
        try:
            return devices.within(READ_LIMIT_S, read)
        except OSError:
            return None

    def _raise(self, failure: int) -> None:
        if failure:
            raise OSError(failure, os.strerror(failure), f"the clock of {self.name}")


def find(roots: Roots, axis: str) -> list[Knob]:
    grant, own_gpus = allocation.job_grant(roots), allocation.own_gpus(roots)
    mover: Mover | SetterLink
    root_may_move = True
    if grant and not grant.withdrawn and any(clock.axis == axis for clock in grant.devices):
        clocks = grant.devices
        mover = _links.get(grant.token) or _links.setdefault(
            grant.token, SetterLink(socket_path(roots, grant))
        )
        peers = _peers.setdefault(grant.token, [])
    elif own_gpus:  # Even root's job must leave the other jobs' devices alone.
        return []
    else:
        site = read_site()
        clocks = devices.find(roots, site, axis)
        # Root too needs the site's consent: a lock cannot be read, and a reset would remove the site's own.
        if axis == "gpu":
            root_may_move = site.set_gpu_clocks
        mover, peers = Mover(clocks), []
    knobs: list[Knob] = []
    for place, clock in enumerate(clocks):
        if clock.axis != axis or not _is_visible(clock) or (own_gpus and clock.name not in own_gpus.uuids):
            continue
        path = mover.path if isinstance(mover, SetterLink) else Path(clock.path or "NVML", axis, clock.name)
        knob = DeviceKnob(
            name=clock.name,
            driver="NVML" if axis == "gpu" else "HSMP",
            max_path=path,
            min_path=path,
            own_max_khz=1000 * clock.steps_mhz[-1],
            own_min_khz=0,
            steps_khz=tuple(1000 * mhz for mhz in clock.steps_mhz),
            cpus=frozenset(clock.cpus),
            switch_s=0.0 if axis == "gpu" else HSMP_SWITCH_S,
            clock=clock,
            place=place,
            mover=mover,
            peers=peers,
            root_may_move=root_may_move,
        )
        if axis == "gpu" and _slurm_sets(clock):
            knob.usable, knob.caveat = False, SLURM_SETS
        knobs.append(knob)
    return knobs


def _is_visible(clock: DeviceClock) -> bool:
    """In a job each task may be shown another GPU. Outside, only this tells which are the program's."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if clock.axis != "gpu" or names is None or "SLURM_JOB_ID" in os.environ or names[:1].isdecimal():
        return True
    return any(name and clock.name.startswith(name) for name in names.split(","))


def _slurm_sets(clock: DeviceClock) -> bool:
    try:
        return devices.within(devices.CALL_LIMIT_S, lambda: nvidia.has_application_clocks(clock.name))
    except OSError:
        return False
