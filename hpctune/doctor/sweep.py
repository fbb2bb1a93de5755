"""Measures time and energy over the frequency grid, as a table that `hpctune simulate` reads."""

import csv
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import TextIO

from hpctune.doctor.bench import TICK_S, Bench, Point
from hpctune.doctor.worker import LOADS
from hpctune.hardware import files
from hpctune.hardware.knobs import cpufreq
from hpctune.hardware.meters.meter import Meter, Scope
from hpctune.model.errors import HpctuneError
from hpctune.model.settings import Grid, Setting

COLUMNS = ("machine", "workload", "core_mhz", "uncore_mhz", "repeat", "time_s", "energy_j", "energy_scope")
STEPS = {"core": 5, "uncore": 4}
STEPS_WITH_GPUS = {"core": 2, "gpu": 6}  # Only a program of the user's can load the GPUs.
MIN_POINT_S = 0.3


def sweep_node(
    bench: Bench,
    path: Path,
    command: list[str],
    seconds: float,
    repeats: int,
    progress: Callable[[str], None],
) -> None:
    """With a command, each row is one run of it. Rows are written as they come, so a break loses none."""
    if not bench.meters.choice.total:
        raise HpctuneError("a sweep needs a power meter: see `hpctune doctor`.")
    columns = (*COLUMNS, "gpu_mhz") if _sweeps_gpus(bench, command) else COLUMNS
    with _create(path) as file:
        table = csv.writer(file, lineterminator="\n")
        try:
            for row in _rows(bench, command, seconds, repeats, progress):
                if not file.tell():
                    table.writerow(columns)
                table.writerow(row)
                file.flush()
            if not file.tell():
                raise HpctuneError("the meters gave no reading during the sweep: see `hpctune doctor`.")
        except OSError as error:
            raise HpctuneError(f"cannot write {path} ({files.reason(error)}): free some space.") from error
        finally:
            if not path.stat().st_size:
                path.unlink()


def _sweeps_gpus(bench: Bench, command: list[str]) -> bool:
    return bool(command) and "gpu" in bench.held.knobs


def _rows(
    bench: Bench, command: list[str], seconds: float, repeats: int, progress: Callable[[str], None]
) -> Iterator[tuple[object, ...]]:
    total, has_gpus = bench.meters.choice.total, _sweeps_gpus(bench, command)
    domains, scope = ({meter.name for meter in total}, "processors") if has_gpus else _energy_scope(total)
    steps = STEPS_WITH_GPUS if has_gpus else STEPS
    grid = bench.held.grid
    swept = (
        replace(axis, steps_mhz=_spread(axis.steps_mhz, steps[axis.name]))
        for axis in grid.axes
        if axis.name in steps
    )
    settings = Grid(tuple(swept)).settings()
    has_turbo = any(map(cpufreq.stands_for_turbo, bench.held.knobs.get("core", ())))
    turbo_mhz = 0
    work: dict[str, float] = {}  # A row's work is one run of the command, or about a second of a load.
    for repeat in range(repeats):
        Random(repeat).shuffle(settings)  # Warming up must not pass for an effect of frequency.
        for point in _points(bench, command, settings, seconds / repeats, progress):
            core_mhz = point.core_mhz
            if has_turbo and core_mhz == grid.top["core"]:
                if not turbo_mhz:  # The top step only stands for turbo, so the table gives what it delivered.
                    turbo_mhz = max(round(point.delivered_core_mhz or 0, -2), core_mhz or 0)
                core_mhz = turbo_mhz
            if point.work_per_s and point.watts_by_domain.keys() >= domains:
                time_s = work.setdefault(point.load, 1 if command else point.work_per_s) / point.work_per_s
                energy_j = time_s * sum(point.watts_by_domain[domain] for domain in domains)
                labels = _label(bench.machine), _label(point.load)
                figures = repeat, f"{time_s:.6g}", f"{energy_j:.6g}", scope
                row = *labels, core_mhz, point.uncore_mhz, *figures
                yield (*row, point.gpu_mhz) if has_gpus else row


def _energy_scope(total: list[Meter]) -> tuple[set[str], str]:
    """The domains to add up, and the table's word for them. Its `package` leaves out DRAM."""
    if packages := {meter.name for meter in total if meter.scope in (Scope.PACKAGE, Scope.MODULE)}:
        return packages, "package"
    return {meter.name for meter in total}, "gpu" if total[0].scope is Scope.GPU else "node"


def _create(path: Path) -> TextIO:
    try:
        return path.open("x", newline="")
    except OSError as error:
        raise HpctuneError(
            f"cannot create {path} ({files.reason(error)}): give --sweep a new file."
        ) from error


def _spread(steps_mhz: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Evenly spaced steps, both ends included."""
    return tuple(
        sorted({steps_mhz[round(index * (len(steps_mhz) - 1) / (count - 1))] for index in range(count)})
    )


def _label(text: str) -> str:
    """Letters, digits, dots and dashes, which no spreadsheet takes for a formula."""
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-") or "unnamed"


def _points(
    bench: Bench, command: list[str], settings: list[Setting], seconds: float, progress: Callable[[str], None]
) -> Iterator[Point]:
    if command:
        for index, setting in enumerate(settings, 1):
            progress(f"run {index} of {len(settings)}")
            yield _run_command(bench, command, setting)
    else:
        for load in LOADS:
            progress(f"{len(settings)} settings under the {load} load")
            yield from bench.measure(load, settings, max(seconds / len(LOADS) / len(settings), MIN_POINT_S))


def _run_command(bench: Bench, command: list[str], setting: Setting) -> Point:
    bench.held.apply(setting)
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    except OSError as error:
        raise HpctuneError(f"cannot start {command[0]} ({files.reason(error)}): check its path.") from error

    def tick() -> bool:
        # Popen.wait with a timeout sleeps for up to 50 ms at a time, which would blur short runs.
        end_s = bench.clock() + TICK_S
        while child.poll() is None and bench.clock() < end_s:
            bench.sleep(0.002)
        return child.returncode is None

    try:
        point = bench.watch(os.path.basename(command[0]), setting, lambda: child.returncode is not None, tick)
    finally:
        child.kill()
        child.wait()
    if child.returncode:
        raise HpctuneError(f"{command[0]} ended with status {child.returncode}: make it work alone first.")
    return point
