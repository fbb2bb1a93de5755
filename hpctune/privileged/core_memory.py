"""Keeps what the hooks know of the cores' own limits from one job to the next."""

from pathlib import Path

from msgspec.structs import replace

from hpctune.hardware import allocation
from hpctune.hardware.knobs import core_requests
from hpctune.hardware.knobs.cpufreq import CoreKnob
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.recovery import restore
from hpctune.hardware.roots import Roots
from hpctune.store.journal import CoreMemory, Saved, boot_id, read_record, write_record


def _path(roots: Roots) -> Path:
    return allocation.hooks_dir(roots) / "cores.json"


def _read(roots: Roots) -> CoreMemory:
    memory = read_record(_path(roots), CoreMemory)
    return memory if memory and memory.boot_id == boot_id() else CoreMemory(boot_id=boot_id())


def _write(roots: Roots, memory: CoreMemory) -> None:
    write_record(_path(roots), memory, 0o644)


def find_requests(roots: Roots, limits: list[Knob]) -> None:
    """Afterwards the usable limits hold the site's own requests, and none holds a passing cap."""
    memory = _read(roots)

    def record_before_trial(limit: CoreKnob) -> None:
        """If the hook is killed while it tries that core, the next one restores it."""
        own = Saved(limit.own.path, max(limit.request_khz, memory.requests.get(limit.own.path, 0)))
        limit.before_write = lambda path, khz: _write(roots, replace(memory, pending=[*memory.pending, own]))

    cores = [limit for limit in limits if isinstance(limit, CoreKnob)]
    for limit in cores:
        record_before_trial(limit)
    new = core_requests.find_requests(roots, cores, memory.requests)
    sure = {limit.own.path: limit.request_khz for limit in cores if limit.usable}
    trial_cores = {
        core.path: core
        for core in (*new, *memory.trial_cores)
        if core.path not in sure or sure.keys().isdisjoint(core.peers)
    }
    if cores:
        _write(
            roots, replace(memory, requests=memory.requests | sure, trial_cores=list(trial_cores.values()))
        )


def defer_restore(roots: Roots, values: list[Saved]) -> None:
    memory = _read(roots)
    _write(roots, replace(memory, pending=list(dict.fromkeys(memory.pending + values))))


def settle(roots: Roots) -> None:
    """Does what could not be done while a CPU was offline, or a cap was in the way."""
    memory = _read(roots)
    if memory.pending:
        failures = restore.restore_values(saved for saved in memory.pending if not restore.is_offline(saved))
        pending = [saved for saved in memory.pending if saved in failures or restore.is_offline(saved)]
        _write(roots, replace(memory, pending=pending))
    core_requests.correct_trial_cores(memory.trial_cores)
