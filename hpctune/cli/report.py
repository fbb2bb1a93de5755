"""`hpctune report`"""

from pathlib import Path
from typing import Annotated

import typer

from hpctune.cli.options import Co2, Currency, Json, Price
from hpctune.model.errors import HpctuneError


def report(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN",
            help="A run folder or Slurm job id; several give one table. By default, the latest run here.",
        ),
    ] = None,
    as_json: Json = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write the report as one self-contained web page."),
    ] = None,
    speedscope: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the sampled stacks for speedscope.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Watch a running job, then report on it.")] = False,
    price_per_kwh: Price = None,
    currency: Currency = "",
    co2_g_per_kwh: Co2 = None,
) -> None:
    """Show what was tuned, what it saved and what it cost."""
    from hpctune.analysis.run_lookup import find_runs
    from hpctune.views.console import make_console
    from hpctune.views.report.follow import follow as follow_run
    from hpctune.views.report.outputs import Outputs, report_one
    from hpctune.views.tariff import Tariff

    tariff = Tariff(price_per_kwh, currency, co2_g_per_kwh)
    try:
        runs = find_runs(targets or [])
    except HpctuneError:
        from hpctune.views.usage import report_from_ledger

        needs_folder = html or speedscope or follow
        if (
            targets
            and len(targets) == 1
            and not needs_folder
            and report_from_ledger(targets[0], tariff, as_json)
        ):
            return
        raise
    if follow:
        latest = max(runs, key=lambda run: run.started_unix_s)
        runs = [follow_run(latest.folder, make_console(stderr=as_json), tariff)]
    if len(runs) == 1:
        report_one(runs[0], tariff, Outputs(as_json, html, speedscope))
    elif html or speedscope:
        raise HpctuneError(f"--html and --speedscope take one run, not {len(runs)}: give one folder.")
    else:
        from hpctune.views.report.many_runs import report_many

        report_many(runs, tariff, as_json)
