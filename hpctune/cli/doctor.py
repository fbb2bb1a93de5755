import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from hpctune.cli.options import Json
from hpctune.model.errors import HpctuneError


def doctor(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- PROGRAM", help="A program for --sweep to measure.")
    ] = None,
    probe: Annotated[
        bool, typer.Option("--probe", help="Load the node, prove that its clocks can be set, and restore it.")
    ] = False,
    sweep: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Save the time and energy at each clock, for `simulate`."),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=1, max=86_400, metavar="N", help="Length of a probe or sweep.")
    ] = 60,
    repeats: Annotated[
        int, typer.Option(min=1, max=100, metavar="N", help="How often a sweep measures each clock.")
    ] = 2,
    as_json: Json = False,
) -> None:
    """Show what this node can do, and how to fix what it cannot.

    It changes nothing, unless you ask for --probe or --sweep. The exit status is 1 if a probe fails.
    """
    from hpctune.doctor import diagnose
    from hpctune.doctor.bench import open_bench
    from hpctune.doctor.check import Check
    from hpctune.doctor.probe import probe_checks, probe_node
    from hpctune.doctor.sweep import sweep_node
    from hpctune.hardware.roots import Roots
    from hpctune.views.console import print_json
    from hpctune.views.doctor import print_diagnosis

    if command and not sweep:
        raise HpctuneError("only a sweep measures a program: add --sweep FILE.csv.")
    if math.isnan(seconds):
        raise HpctuneError("--seconds is not a number: give one, such as 60.")
    roots = Roots.from_environ()
    diagnosis = diagnose(roots)
    if probe:
        try:
            with open_bench(roots) as bench:
                _progress(f"probing for about {seconds:.0f} s")
                diagnosis.probe = probe_node(bench, seconds)
            diagnosis.checks += probe_checks(diagnosis.probe)
        except HpctuneError as error:  # The other findings are still worth showing.
            finding, _, fix = str(error).rpartition(": ")
            diagnosis.checks.append(Check("probe", "problem", finding, fix))
    if sweep:
        with open_bench(roots) as bench:
            sweep_node(bench, sweep, command or [], seconds, repeats, _progress)
        diagnosis.sweep = str(sweep)
    (print_json if as_json else print_diagnosis)(diagnosis)
    if probe and not (diagnosis.probe and diagnosis.probe.passed):
        raise typer.Exit(1)


def _progress(line: str) -> None:
    print(f"hpctune: {line}", file=sys.stderr)
