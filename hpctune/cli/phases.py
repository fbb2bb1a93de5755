"""`hpctune phases`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hpctune.cli import phase_options as shared
from hpctune.cli.options import Json
from hpctune.power_logs.options import LogOptions


@shared.with_log_flags
def phases(
    source: Annotated[Path, Argument(metavar="RUN_OR_LOG", help="A run folder, or a power log.")],
    model: Annotated[Path | None, Option(metavar="FILE", help="A model from `hpctune train`.")] = None,
    method: Annotated[
        str | None,
        Option(
            metavar="default|paper",
            help="hpctune's own method, or the published one. By default, the model's.",
        ),
    ] = None,
    node: Annotated[str | None, Option(metavar="NAME", help="Only this node.")] = None,
    every_row: Annotated[bool, Option("--all", help="List every phase.")] = False,
    as_json: Json = False,
    export: Annotated[
        Path | None, Option(metavar="FILE", help="Save the phases as .csv, .json or .parquet.")
    ] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Save a plot as .png, .svg or .pdf.")] = None,
    unknown: shared.Unknown = True,
    detector: shared.Detector = None,
    adjacent_only: shared.AdjacentOnly = False,
    *,
    log: LogOptions,
) -> None:
    """Split a record of power over time into phases, and name them.

    A phase is a stretch of time in which one kind of work ran. With no model, a run's phases are named after
    the functions that ran. In a log, phases that look alike share a letter: idle, A, B, A...
    """
    from hpctune.analysis.phases.labelling import Labeller, find_phases
    from hpctune.phases.options import LabelOptions
    from hpctune.views.console import print_json
    from hpctune.views.phases import files
    from hpctune.views.phases import terminal as view

    labelling = LabelOptions(detector, adjacent_only, unknown)
    for path, suffixes in (export, files.EXPORT_SUFFIXES), (plot, files.PLOT_SUFFIXES):
        if path:
            files.check_suffix(path, suffixes)
            files.check_output(path, [source, model] if model else [source])
    job = find_phases(
        source, Labeller(files.load_model(model) if model else None, labelling, method), log, node
    )
    if export:
        files.export(job, export)
    if plot:
        files.plot(job, plot)
    if as_json:
        print_json(view.as_json(job))
    else:
        view.print_phases(job, max_rows=None if every_row else view.MAX_ROWS)
