"""`hpctune usage`"""

import math
from pathlib import Path
from typing import Annotated

import typer

from hpctune.cli.options import Co2, Currency, Json, Price
from hpctune.model.errors import HpctuneError


def usage(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH",
            help="Folders to search for runs. By default it reads the ledger, the site's record of all jobs.",
        ),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="Jobs that ended in or after this day or month.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="DATE", help="Jobs that ended in or before this day or month.")
    ] = None,
    by: Annotated[
        str,
        typer.Option(
            metavar="WHAT",
            help="Group by user, account, partition, program, job, node, day or month. "
            "Commas join several, as in user,month.",
        ),
    ] = "user",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a row for each group.")] = False,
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
    if as_json:
        views.usage_json(found, tariff)
    elif as_csv:
        views.usage_csv(found, tariff)
    else:
        views.usage_tables(found, tariff)
