"""`hpctune usage`"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpctune.cli.json_option import Json
from hpctune.cli.report import Co2, Currency, Price
from hpctune.model.errors import HpctuneError

if TYPE_CHECKING:
    from hpctune.views.tariff import Tariff


def usage(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH]...", help="Folders that runs lie below. By default, the site's ledger."
        ),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="Jobs that ended in or after this day or month.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="And in or before this one.")] = None,
    by: Annotated[
        str,
        typer.Option(
            metavar="WHAT",
            help="Sum by user, account, partition, program, job, node, day or month; or several: user,month.",
        ),
    ] = "user",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the groups as CSV.")] = False,
    as_json: Json = False,
    simulated: Annotated[bool, typer.Option("--simulated", help="Count simulated runs too.")] = False,
    publish: Annotated[
        bool, typer.Option("--publish", help="For root: let each user read their own lines of the ledger.")
    ] = False,
    price_per_kwh: Price = None,
    currency: Currency = "",
    co2_g_per_kwh: Co2 = None,
) -> None:
    """Sum the energy, savings and slowdowns of many jobs."""
    from hpctune.analysis.usage.sources import read_parts
    from hpctune.analysis.usage.totals import read_groupings, read_moment, sum_usage
    from hpctune.config.site import read_site
    from hpctune.store import ledger_reader
    from hpctune.views import usage as views
    from hpctune.views.tariff import Tariff

    tariff, keys = Tariff(price_per_kwh, currency, co2_g_per_kwh), read_groupings(by)
    if publish:
        if paths or not read_site().ledger:
            raise HpctuneError("--publish works on the site's ledger: name that in the [site] table alone.")
        ledger_reader.publish(Path(read_site().ledger))
        return
    if as_csv and as_json:
        raise HpctuneError("give --csv or --json, not both.")
    span = (
        read_moment(since, "--since") if since else -math.inf,
        read_moment(until, "--until") if until else math.inf,
    )
    if span[0] > span[1]:
        raise HpctuneError("--since is later than --until: swap them.")
    found = sum_usage(read_parts(paths or [], span, simulated), keys)
    (views.usage_json if as_json else views.usage_csv if as_csv else views.usage_tables)(found, tariff)


def report_from_ledger(job: str, tariff: "Tariff", *, as_json: bool) -> bool:
    """For `hpctune report JOB`, where there is no run folder. Returns whether the ledger has that job."""
    from hpctune.analysis.usage.sources import read_job_parts
    from hpctune.analysis.usage.totals import sum_usage
    from hpctune.views import usage as views

    if not (parts := read_job_parts(job)):
        return False
    (views.ledger_job_json if as_json else views.ledger_job_tables)(job, sum_usage(parts, ("node",)), tariff)
    return True
