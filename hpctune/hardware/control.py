"""Takes a node's knobs for one run, moves them, and gives them back."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from hpctune.config.site import Site, read_site
from hpctune.hardware import allocation, files, restoring, topology
from hpctune.hardware.knobs import Axis, axis_mhz, find_knobs
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.locks import locked
from hpctune.hardware.restoring import repair
from hpctune.hardware.roots import Roots, is_protected, user_dir
from hpctune.hardware.watchdog import Watchdog
from hpctune.model.errors import HpctuneError
from hpctune.store.journal import Journal, boot_id, write_record
from hpctune.model.settings import Grid

__all__ = ["Control", "repair", "take_control"]

Notify = Callable[[str], None]
BUSY = "another hpctune run holds this node's frequencies: run one tuned step on a node at a time"


class Control:
    """The knobs of a node, held by this process. None, or the top of the grid, is the node's own value."""

    def __init__(
        self, roots: Roots, site: Site, knobs: dict[Axis, list[Knob]], job_id: str | None, notify: Notify
    ) -> None:
        self.knobs = knobs
        self.grid = Grid(
            axis_mhz(knobs["core"], site.min_core_mhz), axis_mhz(knobs["uncore"], site.min_uncore_mhz)
        )
        self._roots, self._notify = roots, notify
        self._all = knobs["core"] + knobs["uncore"]
        self._group_of, self._group_knobs = _clock_groups(roots, knobs["core"])
        self._limits = Watchdog(self._all, lambda knob: knob.read_cap_khz())
        self._speeds = Watchdog(self._all, lambda knob: knob.read_speed_khz())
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

    def core_groups(self, cpus: Iterable[int]) -> frozenset[int]:
        """The clock groups of these CPUs, each named by its lowest CPU."""
        return frozenset(self._group_of[cpu] for cpu in cpus if cpu in self._group_of)

    def set_core(self, cpus: Iterable[int], mhz: int | None) -> None:
        """Limit these CPUs, and all that share a clock with them."""
        knobs = [knob for group in self.core_groups(cpus) for knob in self._group_knobs[group]]
        self._set(knobs, self.grid.core_mhz, mhz)

    def set_uncore(self, mhz: int | None) -> None:
        self._set(self.knobs["uncore"], self.grid.uncore_mhz, mhz)

    def check(self) -> None:
        """Call about once a second. Raises if the limits do not hold, or are no longer this job's."""
        if self._journal.loan_token and restoring.is_void(self._roots, self._journal):
            raise HpctuneError(
                "the node's frequencies were taken back, as when another job comes to share it."
            )
        if fault := self._limits.look():
            raise HpctuneError(f"{fault}: stop the daemon that resets it, such as tuned.")
        # The kernel's figure for the delivered frequency is too rough to stop tuning on.
        if fault := self._speeds.look():
            self._notify(f"a knob seems to do nothing: {fault}: run `hpctune doctor --probe` on that node.")

    def restore(self) -> list[str]:
        """Put back what was changed and let go. After a failure the journal stays, for `repair`."""
        if (path := self._journal_path) is None:
            return []
        self._journal_path = None
        with self._locks:
            written = {name for knob in self._all for name in knob.written}
            changed = [saved for saved in self._journal.values if saved.path in written]
            failures = restoring.restore_values(self._roots, changed)
            if not failures:
                path.unlink(missing_ok=True)
        return list(failures.values())

    def _set(self, knobs: list[Knob], axis: tuple[int, ...], mhz: int | None) -> None:
        if self._journal_path is None:
            raise HpctuneError("the node's frequencies were already given back.")
        for knob in knobs:
            if mhz is None or mhz >= axis[-1]:
                cap_khz = knob.own_max_khz
            else:
                cap_khz = knob.nearest_khz(max(mhz, axis[0]) * 1000 + 999)
                if mhz > knob.own_max_khz // 1000 and not self._clamp_reported:
                    self._clamp_reported = True
                    self._notify(
                        f"{mhz} MHz is above the limit of {knob.name}, which stays at {cap_khz // 1000} MHz."
                    )
            if cap_khz != knob.cap_khz:
                try:
                    knob.move(cap_khz)
                except OSError as error:
                    raise HpctuneError(
                        f"cannot set {knob.max_path} ({files.reason(error)}): run `hpctune doctor` there."
                    ) from error


def _clock_groups(roots: Roots, knobs: list[Knob]) -> tuple[dict[int, int], dict[int, list[Knob]]]:
    """CPUs share a clock through a policy, and as SMT siblings: a core follows its faster thread."""
    members: dict[int, frozenset[int]] = {}
    for knob in knobs:
        cpus = frozenset().union(*(topology.siblings(roots, cpu) for cpu in knob.cpus))
        cpus = cpus.union(*(members.get(cpu, ()) for cpu in cpus))
        members |= dict.fromkeys(cpus, cpus)
    group_of = {cpu: min(cpus) for cpu, cpus in members.items()}
    group_knobs: dict[int, list[Knob]] = {}
    for knob in knobs:
        group_knobs.setdefault(group_of[min(knob.cpus)], []).append(knob)
    return group_of, group_knobs


def take_control(
    roots: Roots, job_id: str | None, *, cores: bool = True, notify: Notify, granted: bool = False
) -> Control | None:
    """The node's knobs, or None and one notice that says why not.

    `cores=False` leaves core frequency to Slurm. `granted` skips Slurm's say, for a node of the job's own.
    """
    try:
        return _take(roots, job_id, cores, notify, granted)
    except HpctuneError as error:
        notify(f"not tuning: {str(error).rstrip('.')}.")
    except OSError as error:
        notify(f"not tuning: cannot keep a journal ({error}): free some space, or set HPCTUNE_RUN_DIR.")
    return None


def _take(roots: Roots, job_id: str | None, cores: bool, notify: Notify, granted: bool) -> Control:
    axes: tuple[Axis, ...] = ("core", "uncore") if cores else ("uncore",)
    site = read_site()
    if not any(find_knobs(roots, axis) for axis in axes):
        raise HpctuneError(
            "this node has no frequency control: see `hpctune doctor`"
            if cores
            else "Slurm sets the core frequency and the uncore has no control: leave out --cpu-freq"
        )
    if job_id is not None and not granted:
        _check_allocation(roots, job_id, site)
    if failures := repair(roots):
        raise HpctuneError(f"an earlier run left changes ({failures[0]}): run `hpctune restore`")
    path = restoring.journal_path(roots, user_dir(roots))
    with locked(restoring.turn_lock(path), restoring.TURN_WAIT_S), ExitStack() as locks:
        # The kernel's own folder is the one thing that all users and run directories have in common.
        for lock in (restoring.owner_lock(path), roots.cpu):
            if not locks.enter_context(locked(lock)):
                raise HpctuneError(BUSY)
        if path.exists():  # its owner died just now
            raise HpctuneError(BUSY)
        knobs: dict[Axis, list[Knob]] = {"core": [], "uncore": []}
        knobs |= _writable({axis: find_knobs(roots, axis) for axis in axes}, notify)
        control = Control(roots, site, knobs, job_id, notify)
        control.begin(path, locks)
        return control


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


def _writable(found: dict[Axis, list[Knob]], notify: Notify) -> dict[Axis, list[Knob]]:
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
        raise HpctuneError(next(iter(denials + caveats), "the node's frequency controls have vanished"))
    for line in (*caveats, *(f"tuning only in part: {denial}." for denial in denials)):
        notify(line)
    for knob in (knob for knobs in held.values() for knob in knobs):
        if not files.opens(knob.min_path, os.O_WRONLY):  # a site may open only the upper limit to users
            knob.steps_khz = tuple(khz for khz in knob.steps_khz if khz >= knob.own_min_khz)
    return held
