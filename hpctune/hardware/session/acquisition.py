"""Decides which of a node's knobs a run may have, and takes them."""

import os
from collections.abc import Collection
from contextlib import ExitStack

from hpctune.config.site import Site
from hpctune.hardware import allocation
from hpctune.hardware.knobs import AXES, find_knobs
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.locks import locked
from hpctune.hardware.recovery import public_journal, restore
from hpctune.hardware.recovery.run_journal import RunJournal
from hpctune.hardware.roots import Roots, is_protected, user_dir
from hpctune.hardware.session.held_knobs import HeldKnobs
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice, Notify
from hpctune.store.journal import Grant

SLURM_REQUESTS = {"core": ("SLURM_CPU_FREQ_REQ",), "gpu": ("SLURM_GPU_FREQ", "SLURMD_TRES_FREQ")}
SLURM_SETS_GPUS = (
    "Slurm sets this step's GPU clocks, by --gpu-freq or the site's GpuFreqDef, so they are left alone."
)
ONLY_GPUS = "the job shares its node, so only the clocks of its own GPUs can be set"
BUSY = "another hpctune run holds this node's frequencies: run one tuned step on a node at a time"


def take_knobs(
    roots: Roots, job_id: str | None, notify: Notify, axes: Collection[str] = AXES, *, granted: bool = False
) -> HeldKnobs:
    """Raises with the reason if there are none. `granted` skips Slurm's say, on a node of the job's own."""
    site = allocation.job_site(roots)
    slurm_sets = {axis for axis, names in SLURM_REQUESTS.items() if any(map(os.environ.get, names))}
    grant = allocation.job_grant(roots)
    if grant and grant.gpus:
        _check_gpu_grant(grant, axes)
        axes = ["gpu"]
    found = [axis for axis in AXES if find_knobs(roots, axis)]
    if not found:
        raise HpctuneError("this node has no frequency control: see `hpctune doctor`", kind="no-knobs")
    if not (present := [axis for axis in found if axis in axes]):
        raise HpctuneError(f"this node has no control of the {' or '.join(axes)} clock: see `hpctune doctor`")
    if not (free := [axis for axis in present if axis not in slurm_sets]):
        remedy = "--gpu-freq, or ask whether the site sets GpuFreqDef" if present == ["gpu"] else "--cpu-freq"
        raise HpctuneError(
            f"Slurm sets the {present[0]} frequency, and there is no other to tune: leave out {remedy}"
        )
    if "gpu" in present and "gpu" in slurm_sets:
        notify(Notice("knobs", SLURM_SETS_GPUS))
    if grant and grant.gpus:
        # The job's setter serves one run at a time, so neither the node's lock nor a journal is needed.
        held = HeldKnobs(roots, site, _writable({"gpu": find_knobs(roots, "gpu")}, {}, notify), notify)
        held.begin(None, grant)
        return held
    try:
        if job_id is not None and not granted:
            _check_allocation(roots, job_id, site)
        return _take(roots, site, job_id, free, notify)
    except OSError as error:
        raise HpctuneError(
            f"cannot keep a journal ({error}): free some space, or set HPCTUNE_RUN_DIR"
        ) from error


def _check_gpu_grant(grant: Grant, axes: Collection[str]) -> None:
    if grant.withdrawn:
        raise HpctuneError("the job's GPU clocks were taken back: see the hooks' log on that node")
    if "gpu" not in axes:
        raise HpctuneError(f"{ONLY_GPUS}: add gpu to --tune, or submit the job with --exclusive")
    if not grant.devices:
        raise HpctuneError(grant.withheld["gpu"])


def _take(roots: Roots, site: Site, job_id: str | None, axes: list[str], notify: Notify) -> HeldKnobs:
    if failures := restore.repair(roots):
        raise HpctuneError(f"an earlier run left changes ({failures[0]}): run `hpctune restore`")
    path = restore.journal_path(roots, user_dir(roots))
    with ExitStack() as turn, ExitStack() as locks:
        # The kernel's own folder is the one thing that all users and run directories have in common.
        if not (
            turn.enter_context(locked(restore.turn_lock(path), restore.TURN_WAIT_S))
            and all(locks.enter_context(locked(lock)) for lock in (restore.owner_lock(path), roots.cpu))
        ):
            raise HpctuneError(BUSY)
        if path.exists():  # Its owner died just now.
            raise HpctuneError(BUSY)
        grant = allocation.node_grant(roots)
        grant = grant if grant and not grant.withdrawn else None
        left = {} if grant else public_journal.left_by_last_run(roots, path.name)
        if unrestored := restore.undo(list(left), left):
            raise HpctuneError(
                f"another user's run left changes ({min(unrestored.values())}): "
                "an administrator must run `hpctune restore`"
            )
        found = {axis: find_knobs(roots, axis) for axis in axes}
        held = HeldKnobs(roots, site, _writable(found, grant.withheld if grant else {}, notify), notify)
        held.begin(RunJournal(path, held.saved(), job_id, grant, locks), grant)
        return held


def _check_allocation(roots: Roots, job_id: str, site: Site) -> None:
    if is_protected(allocation.hooks_dir(roots)):
        if not site.lend_clocks:
            raise HpctuneError(allocation.NO_CLOCKS)
        grant = allocation.node_grant(roots)
        if not grant or grant.withdrawn or job_id not in (grant.job_id, grant.leader_job_id):
            raise HpctuneError(allocation.prolog_verdict(roots, job_id))
    # With no hooks, the site that made the files writable has given its consent, but not to slow others.
    elif allocation.holds_whole_node(os.environ, roots, site) is False:
        raise HpctuneError(allocation.SHARED)


def _writable(
    found: dict[str, list[Knob]], withheld: dict[str, str], notify: Notify
) -> dict[str, list[Knob]]:
    held: dict[str, list[Knob]] = {}
    caveats, denials = [], []
    for axis, knobs in found.items():
        if some := [knob for knob in knobs if knob.usable and knob.is_writable()]:
            held[axis] = some
        if caveat := next((knob.caveat for knob in knobs if not knob.usable), withheld.get(axis)):
            caveats.append(caveat)
        elif denied := next((knob for knob in knobs if knob not in some), None):
            what = "set the GPUs' clocks" if axis == "gpu" else f"write {denied.max_path}"
            how = "set_gpu_clocks in the [site] table" if axis == "gpu" else "the Slurm hooks"
            denials.append(f"no right to {what}: an administrator can allow it with {how}")
    if not held:
        why = next(iter(denials + caveats), "the node's frequency controls have vanished")
        raise HpctuneError(why, kind="no-rights" if denials else None)
    for line in (*caveats, *(f"tuning only in part: {denial}." for denial in denials)):
        notify(Notice("knobs", line))
    return held
