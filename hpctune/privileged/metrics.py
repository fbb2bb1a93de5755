"""A node's figures as a text file for Prometheus's node_exporter."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec import Struct

from hpctune.hardware import allocation
from hpctune.hardware.knobs import AXES, find_knobs, has_devices
from hpctune.hardware.roots import Roots
from hpctune.privileged import metering
from hpctune.store.atomic import replacing
from hpctune.store.ledger import LedgerLine

Samples = dict[str, float | None]  # The keys are the samples' labels.
NVML_LIMIT_S = 4.0  # This must be less than the time for which a later writer waits its turn.


class Claimed(Struct):
    """The sums of jobs' claims since boot. Losses are kept apart from savings, so that no sum can fall."""

    saved_j: float = 0.0
    lost_j: float = 0.0
    run_s: float = 0.0
    lost_s: float = 0.0
    jobs_over_bound: int = 0
    worst_slowdown_percent: float = 0.0


def _claimed_path(roots: Roots) -> Path:
    return allocation.hooks_dir(roots) / "claimed.json"


def _read_claimed(roots: Roots) -> Claimed:
    try:
        return msgspec.json.decode(_claimed_path(roots).read_bytes(), type=Claimed)
    except (OSError, msgspec.DecodeError):
        return Claimed()


def add_claims(roots: Roots, line: LedgerLine) -> None:
    claimed, saved_j = _read_claimed(roots), line.claimed_saved_j or 0.0
    claimed.saved_j += max(saved_j, 0.0)
    claimed.lost_j += max(-saved_j, 0.0)
    if line.claimed_slowdown_percent is not None and line.claimed_runtime_s:
        percent = max(line.claimed_slowdown_percent, 0.0)
        claimed.run_s += line.claimed_runtime_s
        claimed.lost_s += line.claimed_runtime_s * percent / (100 + percent)
        claimed.worst_slowdown_percent = max(claimed.worst_slowdown_percent, percent)
        if line.claimed_bound_percent is not None and round(percent, 1) > line.claimed_bound_percent:
            claimed.jobs_over_bound += 1
    with replacing(_claimed_path(roots)) as draft:
        draft.write_bytes(msgspec.json.encode(claimed))


def write(roots: Roots, path: Path, waiting_lines: int) -> None:
    tally = metering.read_tally(roots)
    is_granted = any(not grant.withdrawn for grant in allocation.all_grants(roots))
    claimed = _read_claimed(roots)
    limits: Samples = {}
    speeds: Samples = {}
    for axis in AXES:
        label = f'{{axis="{axis}"}}'
        uses_nvml = axis == "gpu" and has_devices(roots, axis)
        limits[label], speeds[label] = _gpu_clocks_in_new_process() if uses_nvml else _clocks_hz(roots, axis)
    metrics: dict[str, tuple[str, Samples]] = {
        "power_watts": ("Mean metered power between the last two readings.", {"": tally.watts}),
        "power_partial": ("Whether that power lacks a part of the node.", {"": int(tally.partial)}),
        "energy_joules_total": ("Metered energy, over the spans that could be told.", {"": tally.energy_j}),
        "clock_limit_hertz": ("Mean upper limit of a clock.", limits),
        "clock_hertz": ("Mean delivered frequency of a clock.", speeds),
        "claimed_saved_joules_total": ("Energy that jobs say they saved.", {"": claimed.saved_j}),
        "claimed_lost_joules_total": ("Energy that jobs say tuning cost them.", {"": claimed.lost_j}),
        "claimed_run_seconds_total": ("How long the runs took that gave a slowdown.", {"": claimed.run_s}),
        "claimed_lost_seconds_total": ("How much of that they put down to tuning.", {"": claimed.lost_s}),
        "jobs_over_bound_total": ("Jobs that say they broke their bound.", {"": claimed.jobs_over_bound}),
        "worst_slowdown_percent": ("The largest claimed since boot.", {"": claimed.worst_slowdown_percent}),
        "lent": ("Whether a job has access to the clocks.", {"": int(is_granted)}),
        "failed_restores_total": ("Epilogs that could not restore the node.", {"": tally.failed_restores}),
        "ledger_waiting_lines": ("Lines that are yet to reach the ledger.", {"": waiting_lines}),
        "updated_timestamp_seconds": ("When this was written.", {"": round(time.time())}),
    }
    lines = []
    for name, (about, samples) in metrics.items():
        if known := [
            f"hpctune_{name}{labels} {value}" for labels, value in samples.items() if value is not None
        ]:
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# HELP hpctune_{name} {about}", f"# TYPE hpctune_{name} {kind}", *known]
    with replacing(path) as draft:
        draft.write_text("\n".join([*lines, ""]))


def _clocks_hz(roots: Roots, axis: str) -> tuple[float | None, float | None]:
    """The mean limit and the mean delivered frequency."""
    limits = find_knobs(roots, axis)
    limit_hz = _mean_hz([limit.read_cap_khz() for limit in limits])
    return limit_hz, _mean_hz([limit.read_speed_khz() for limit in limits])


def _gpu_clocks_in_new_process() -> tuple[float | None, float | None]:
    """The writer is a fork of a hook that has used NVML, and has closed the descriptors that NVML needs."""
    command = [sys.executable, "-I", "-m", __name__]
    # With the hook's job id, it would look only at that job's GPUs.
    environ = {name: value for name, value in os.environ.items() if name != "SLURM_JOB_ID"}
    try:
        limit_hz, speed_hz = json.loads(subprocess.check_output(command, env=environ, timeout=NVML_LIMIT_S))
    except (subprocess.SubprocessError, ValueError):
        return None, None
    return limit_hz, speed_hz


def _mean_hz(readings_khz: list[int | None]) -> float | None:
    return 1000 * fmean(known) if (known := list(filter(None, readings_khz))) else None


if __name__ == "__main__":
    print(json.dumps(_clocks_hz(Roots.from_environ(), "gpu")))
