"""Takes a node's knobs for one run, moves them, and gives them back."""

import os
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from hpctune.config.site import Site, read_site
from hpctune.hardware import allocation, files, restoring, topology
from hpctune.hardware.knobs import AXES, axis_mhz, find_knobs
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.locks import locked
from hpctune.hardware.roots import Roots, is_protected, user_dir
from hpctune.hardware.watchdog import Watchdog
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice, Notify
from hpctune.model.settings import Axis, Grid, Setting
from hpctune.store.journal import Journal, boot_id, write_record

BUSY = "another hpctune run holds this node's frequencies: run one tuned step on a node at a time"


class HeldKnobs:
    """The knobs of a node, held by this process. The top of the grid is the node's own value.

    `groups` gives, for each axis, the CPUs behind each group of knobs that move together.
    """

    def __init__(
        self, roots: Roots, site: Site, knobs: dict[str, list[Knob]], job_id: str | None, notify: Notify
    ) -> None:
        self.knobs = knobs
        self._steps_mhz = {axis: axis_mhz(knobs[axis], site.floor_mhz(axis)) for axis in knobs}
        self.grid = Grid(
            tuple(
                Axis(name, mhz, AXES[name].scope, AXES[name].switch_s)
                for name, mhz in self._steps_mhz.items()
            )
        )
        grouped = {axis: _clock_groups(roots, knobs[axis]) for axis in knobs}
        self.groups = {axis: list(groups) for axis, groups in grouped.items()}
        self._grouped = {axis: list(groups.values()) for axis, groups in grouped.items()}
        self.roots, self._notify = roots, notify
        self._all = [knob for some in knobs.values() for knob in some]
        self._limits = Watchdog(self._all, lambda knob: knob.read_cap_khz(), exact=True)
        self._speeds = Watchdog(self._all, lambda knob: knob.read_speed_khz(), exact=False)
        self._clamp_reported = False
        loan = allocation.current_loan(roots)
        self._journal = Journal(
            boot_id=boot_id(),
            pid=os.getpid(),
            job_id=job_id,
            loan_token=loan.token if loan and not loan.withdrawn else None,
            values=[saved for knob in self._all for saved in knob.saved()],
        )
        self._journal_path: Path | None = None
        self._locks = ExitStack()

    def begin(self, journal_path: Path, locks: ExitStack) -> None:
        """Write the journal and take over the locks. No knob moves before this."""
        write_record(journal_path, self._journal, 0o600)
        self._journal_path, self._locks = journal_path, locks.pop_all()

    def apply(self, setting: Setting) -> None:
        """On the whole node."""
        for axis, groups in self.groups.items():
            for group in range(len(groups)):
                self.set(axis, group, setting.get(axis))

    def set(self, axis: str, group: int, mhz: int | None) -> None:
        if self._journal_path is None:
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
            if cap_khz != knob.cap_khz:
                try:
                    knob.move(cap_khz)
                except OSError as error:
                    raise HpctuneError(
                        f"cannot set {knob.max_path} ({files.reason(error)}): run `hpctune doctor` there."
                    ) from error

    @property
    def may_be_overruled(self) -> bool:
        """Whether a limit has lately read higher than it was set."""
        return self._limits.is_suspicious

    def check(self) -> None:
        """Call about once a second. Raises if the limits do not hold, or are no longer this job's."""
        if self._journal.loan_token and restoring.is_void(self.roots, self._journal):
            raise HpctuneError(
                "the node's frequencies were taken back, as when another job comes to share it."
            )
        if fault := self._limits.look():
            raise HpctuneError(f"{fault}: stop the daemon that resets it, such as tuned.")
        # The kernel's figure for the delivered frequency is too rough to stop tuning on.
        if fault := self._speeds.look():
            line = f"a knob seems to do nothing: {fault}: run `hpctune doctor --probe` on that node."
            self._notify(Notice("knobs", line))

    def restore(self) -> list[str]:
        """Put back what was changed and let go. After a failure the journal stays, for `repair`."""
        if (path := self._journal_path) is None:
            return []
        self._journal_path = None
        with self._locks:
            written = {name for knob in self._all for name in knob.written}
            changed = [saved for saved in self._journal.values if saved.path in written]
            failures = restoring.restore_values(self.roots, changed)
            if not failures:
                path.unlink(missing_ok=True)
        return list(failures.values())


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


def take_knobs(
    roots: Roots, job_id: str | None, notify: Notify, axes: Collection[str] = AXES, *, granted: bool = False
) -> HeldKnobs:
    """Raises with the reason if there are none. `granted` skips Slurm's say, on a node of the job's own."""
    site = read_site()
    slurm_sets = {"core"} if "SLURM_CPU_FREQ_REQ" in os.environ else set()
    found = [axis for axis in AXES if find_knobs(roots, axis)]
    if not found:
        raise HpctuneError("this node has no frequency control: see `hpctune doctor`", kind="no-knobs")
    if not (present := [axis for axis in found if axis in axes]):
        raise HpctuneError(f"this node has no control of the {' or '.join(axes)} clock: see `hpctune doctor`")
    if not (free := [axis for axis in present if axis not in slurm_sets]):
        raise HpctuneError(
            "Slurm sets the core frequency, and there is no other to tune: leave out --cpu-freq"
        )
    try:
        if job_id is not None and not granted:
            _check_allocation(roots, job_id, site)
        return _take(roots, site, job_id, free, notify)
    except OSError as error:
        raise HpctuneError(
            f"cannot keep a journal ({error}): free some space, or set HPCTUNE_RUN_DIR"
        ) from error


def _take(roots: Roots, site: Site, job_id: str | None, axes: list[str], notify: Notify) -> HeldKnobs:
    if failures := restoring.repair(roots):
        raise HpctuneError(f"an earlier run left changes ({failures[0]}): run `hpctune restore`")
    path = restoring.journal_path(roots, user_dir(roots))
    with ExitStack() as turn, ExitStack() as locks:
        # The kernel's own folder is the one thing that all users and run directories have in common.
        if not (
            turn.enter_context(locked(restoring.turn_lock(path), restoring.TURN_WAIT_S))
            and all(locks.enter_context(locked(lock)) for lock in (restoring.owner_lock(path), roots.cpu))
        ):
            raise HpctuneError(BUSY)
        if path.exists():  # its owner died just now
            raise HpctuneError(BUSY)
        knobs = _writable({axis: find_knobs(roots, axis) for axis in axes}, notify)
        held = HeldKnobs(roots, site, knobs, job_id, notify)
        held.begin(path, locks)
        return held


def _check_allocation(roots: Roots, job_id: str, site: Site) -> None:
    if is_protected(allocation.hooks_dir(roots)):
        loan = allocation.current_loan(roots)
        if not loan or loan.withdrawn or job_id not in (loan.job_id, loan.leader_job_id):
            raise HpctuneError(allocation.prolog_verdict(roots, job_id))
    # With no hooks, the site that made the files writable has given its consent, but not to slow others.
    elif allocation.holds_whole_node(os.environ, roots, site) is False:
        raise HpctuneError(allocation.SHARED)


def is_writable(knob: Knob) -> bool:
    return files.opens(knob.max_path, os.O_WRONLY)


def _writable(found: dict[str, list[Knob]], notify: Notify) -> dict[str, list[Knob]]:
    held = {
        axis: [knob for knob in knobs if knob.usable and is_writable(knob)] for axis, knobs in found.items()
    }
    caveats, denials = [], []
    for axis, knobs in found.items():
        caveats += [knob.caveat for knob in knobs if knob.caveat][:1]
        denials += [
            f"no right to write {knob.max_path}: an administrator can lend it with the Slurm hooks"
            for knob in knobs
            if knob.usable and knob not in held[axis]
        ][:1]
    if not any(held.values()):
        why = next(iter(denials + caveats), "the node's frequency controls have vanished")
        raise HpctuneError(why, kind="no-rights" if denials else None)
    for line in (*caveats, *(f"tuning only in part: {denial}." for denial in denials)):
        notify(Notice("knobs", line))
    for knob in (knob for knobs in held.values() for knob in knobs):
        if not files.opens(knob.min_path, os.O_WRONLY):  # a site may open only the upper limit to users
            knob.steps_khz = tuple(khz for khz in knob.steps_khz if khz >= knob.own_min_khz)
    return {axis: knobs for axis, knobs in held.items() if knobs}
