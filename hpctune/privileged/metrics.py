"""A node's figures as a text file for Prometheus's node_exporter."""

import time
from pathlib import Path
from statistics import fmean

from hpctune.hardware import allocation
from hpctune.hardware.knobs import AXES, find_knobs
from hpctune.hardware.roots import Roots
from hpctune.privileged import metering
from hpctune.store.whole import replacing

Samples = dict[str, float | None]  # by their labels


def write(roots: Roots, path: Path, saved_j: float, waiting_lines: int) -> None:
    tally, loan = metering.read_tally(roots), allocation.current_loan(roots)
    limits: Samples = {}
    speeds: Samples = {}
    for axis in AXES:
        knobs, label = find_knobs(roots, axis), f'{{axis="{axis}"}}'
        limits[label] = _mean_hz([knob.read_cap_khz() for knob in knobs])
        speeds[label] = _mean_hz([knob.read_speed_khz() for knob in knobs])
    metrics: dict[str, tuple[str, Samples]] = {
        "power_watts": ("Mean metered power between the last two readings.", {"": tally.watts}),
        "energy_joules_total": ("Metered energy, over the spans that could be told.", {"": tally.energy_j}),
        "clock_limit_hertz": ("Mean upper limit of a clock.", limits),
        "clock_hertz": ("Mean delivered frequency of a clock.", speeds),
        "claimed_saving_joules": ("What jobs say they saved since boot. It can fall.", {"": saved_j}),
        "lent": ("Whether a job holds the knobs.", {"": int(bool(loan and not loan.withdrawn))}),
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


def _mean_hz(readings_khz: list[int | None]) -> float | None:
    return 1000 * fmean(known) if (known := list(filter(None, readings_khz))) else None
