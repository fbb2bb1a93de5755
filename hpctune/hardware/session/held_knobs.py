"""Moves the knobs that a run holds, and gives them back."""

import errno
import os

from hpctune.config.site import Site
from hpctune.hardware import allocation, files, topology
from hpctune.hardware.knobs import AXES, axis_mhz, core_requests
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.recovery import restore
from hpctune.hardware.recovery.run_journal import RunJournal
from hpctune.hardware.roots import Roots
from hpctune.hardware.session.watchdog import BackgroundWatchdog, Watchdog
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice, Notify
from hpctune.model.settings import Axis, Grid, Setting
from hpctune.store.journal import Grant, Saved, TrialCore


class AxisError(HpctuneError):
    """One axis cannot be tuned any more. The others can."""

    def __init__(self, axis: str, line: str, *, was_overruled: bool = False) -> None:
        super().__init__(line)
        self.axis, self.was_overruled = axis, was_overruled


class HeldKnobs:
    """The knobs of a node, held by this process. The top of the grid is the node's own value.

    `groups` gives, for each axis, the CPUs behind each group of knobs that move together.
    """

    def __init__(self, roots: Roots, site: Site, knobs: dict[str, list[Knob]], notify: Notify) -> None:
        self.roots, self.knobs, self._site, self._notify = roots, knobs, site, notify
        self._all = [knob for some in knobs.values() for knob in some]
        self._clamp_reported = False
        self._offline: dict[Knob, int] = {}  # with the limit that each is to get when it returns
        self._stuck: list[Saved] = []  # of axes that were dropped
        self._unreset: list[str] = []
        self._trial_cores: list[TrialCore] = []
        self._journal: RunJournal | None = None
        self._grant: Grant | None = None
        self._is_held = False

    def saved(self) -> list[Saved]:
        """The node's own values, in the order of restoring."""
        return [saved for knob in self._all for saved in knob.saved()]

    def begin(self, journal: RunJournal | None, grant: Grant | None) -> None:
        """No knob moves before this. Those that the root setter moves need no journal."""
        self._journal, self._grant, self._is_held = journal, grant, True
        if journal:
            for knob in self._all:
                knob.before_write = journal.writes.note
        try:
            self._prepare({saved.path: saved.value for saved in grant.values} if grant else {})
        except BaseException:
            self.restore()
            raise

    def _prepare(self, granted: dict[str, int]) -> None:
        lines, usable = [], {}
        for axis, knobs in self.knobs.items():
            try:
                self._trial_cores += core_requests.find_requests(
                    self.roots, knobs, granted, trusted=bool(granted)
                )
                if self._journal:
                    self._journal.correct(self.saved())
                for knob in knobs:
                    if knob.usable:
                        knob.prepare()
            except OSError as error:
                lines.append(f"the {axis} clock is left alone: {_refusal(error)}.")
                continue
            lines += [knob.caveat for knob in knobs if knob.caveat][:1]
            if some := [knob for knob in knobs if knob.usable]:
                usable[axis] = some
        if not usable:
            raise HpctuneError(lines[0])
        for line in lines:
            self._notify(Notice("knobs", line))
        self._arrange(usable)
        speeds = (knob.speed_path for knobs in usable.values() for knob in knobs[:1] if knob.speed_path)
        if blind := next((p for p in speeds if p.exists() and not files.opens(p, os.O_RDONLY)), None):
            line = f"cannot read {blind}, so an ignored frequency limit goes unnoticed: install the hooks."
            self._notify(Notice("knobs", line))

    def _arrange(self, knobs: dict[str, list[Knob]]) -> None:
        self.knobs = knobs
        self._steps_mhz = {axis: axis_mhz(knobs[axis], self._site.floor_mhz(axis)) for axis in knobs}
        self.grid = Grid(
            tuple(
                Axis(name, mhz, AXES[name].scope, max(AXES[name].switch_s, knobs[name][0].switch_s))
                for name, mhz in self._steps_mhz.items()
            )
        )
        grouped = {axis: _clock_groups(self.roots, knobs[axis]) for axis in knobs}
        self.groups = {axis: list(groups) for axis, groups in grouped.items()}
        self._grouped = {axis: list(groups.values()) for axis, groups in grouped.items()}
        self._limits = {a: Watchdog(knobs[a], lambda knob: knob.read_cap_khz(), exact=True) for a in knobs}
        self._speeds = {axis: BackgroundWatchdog(knobs[axis]) for axis in knobs}

    def apply(self, setting: Setting) -> None:
        """On the whole node."""
        for axis, groups in self.groups.items():
            for group in range(len(groups)):
                self.set(axis, group, setting.get(axis))

    def settle(self) -> None:
        """Wait for the moves that are made in the background."""
        for axis, knobs in self.knobs.items():
            try:
                knobs[0].settle()
            except OSError as error:
                raise AxisError(axis, _refusal(error)) from error

    def set(self, axis: str, group: int, mhz: int | None) -> None:
        if not self._is_held:
            raise HpctuneError("the node's frequencies were already given back.")
        steps_mhz = self._steps_mhz[axis]
        for knob in self._grouped[axis][group]:
            if mhz is None or mhz >= steps_mhz[-1]:
                cap_khz = knob.own_max_khz
            else:
                cap_khz = knob.nearest_khz(max(mhz, steps_mhz[0]) * 1000 + 999)
                if mhz > knob.own_max_khz // 1000 and not self._clamp_reported:
                    self._clamp_reported = True
                    line = (
                        f"{mhz} MHz is above the limit of {knob.name}, which stays at {cap_khz // 1000} MHz."
                    )
                    self._notify(Notice("knobs", line))
            self._move(axis, knob, cap_khz)

    def _move(self, axis: str, knob: Knob, cap_khz: int) -> None:
        self._offline.pop(knob, None)
        try:
            if cap_khz != knob.cap_khz:
                knob.move(cap_khz)
        except OSError as error:
            if error.errno != errno.EBUSY or not knob.cpus.isdisjoint(topology.online_cpus(self.roots)):
                raise AxisError(axis, _refusal(error)) from error
            self._offline[knob] = cap_khz

    @property
    def may_be_overruled(self) -> bool:
        """Whether a limit has lately read higher than it was set."""
        return any(watchdog.is_suspicious for watchdog in self._limits.values())

    @property
    def is_stuck(self) -> bool:
        """Whether an axis that was dropped could not be put back."""
        return bool(self._stuck or self._unreset)

    def check(self) -> None:
        """Raises if the limits do not hold, or are no longer this job's.

        Call it about once a second, just after a switch: it starts reads that can hold up a write for 10 ms.
        """
        if self._grant and not allocation.is_in_force(self.roots, self._grant):
            raise HpctuneError(
                "the node's frequencies were taken back, as when another job comes to share it."
            )
        self._stuck = list(restore.restore_values(self._stuck))
        for axis, knobs in self.knobs.items():
            for knob in self._offline.keys() & knobs:
                self._move(axis, knob, self._offline[knob])
            try:
                overruled, idle = self._limits[axis].look(), self._speeds[axis].look()
            except OSError as error:
                raise AxisError(axis, _refusal(error), was_overruled=True) from error
            if overruled:
                line = f"{overruled}: stop the daemon that resets it, such as tuned"
                raise AxisError(axis, line, was_overruled=True)
            if idle:
                raise AxisError(axis, f"a limit has no effect: {idle}: run `hpctune doctor --probe` there")

    def drop(self, axis: str) -> None:
        """Put one axis back, and go on with the others."""
        dropped = self.knobs[axis]
        self._unreset += [line for knob in dropped for line in knob.let_go()]
        self._stuck += restore.restore_values(s for s in self._written(dropped) if not s.device)
        self._arrange({name: knobs for name, knobs in self.knobs.items() if name != axis})

    def restore(self) -> list[str]:
        """Put back what was changed and let go. After a failure the journal stays, for `repair`."""
        if not self._is_held:
            return []
        self._is_held, is_restored = False, False
        try:
            written = self._written(self._all)
            failures = restore.restore_values(saved for saved in written if not saved.device)
            unreset = self._unreset + [line for knob in self._all for line in knob.let_go()]
            if unreset:
                failures |= restore.restore_values(saved for saved in written if saved.device)
            core_requests.correct_trial_cores(self._trial_cores)
            is_restored = not failures
            return [*failures.values(), *unreset[:1]]
        finally:
            if self._journal:
                self._journal.close(is_restored=is_restored)

    def _written(self, knobs: list[Knob]) -> list[Saved]:
        paths = self._journal.writes.latest if self._journal else {}
        return [saved for knob in knobs for saved in knob.saved() if saved.path in paths]


def _refusal(error: OSError) -> str:
    return f"cannot set {error.filename or 'a limit'} ({files.reason(error)}): run `hpctune doctor` there"


def _clock_groups(roots: Roots, knobs: list[Knob]) -> dict[frozenset[int], list[Knob]]:
    """Knobs move together if they serve one CPU, or SMT siblings: a core follows its faster thread."""
    members: dict[int, frozenset[int]] = {}
    for knob in knobs:
        cpus = frozenset().union(*(topology.siblings(roots, cpu) for cpu in knob.cpus))
        cpus = cpus.union(*(members.get(cpu, ()) for cpu in cpus))
        members |= dict.fromkeys(cpus, cpus)
    groups: dict[frozenset[int], list[Knob]] = {}
    for knob in knobs:
        groups.setdefault(members[min(knob.cpus)] if knob.cpus else knob.cpus, []).append(knob)
    return groups
