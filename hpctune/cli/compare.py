"""`hpctune compare`"""

from typing import Annotated

import typer

from hpctune.cli.json_option import Json
from hpctune.cli.report import Co2, Currency, Price


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="The run to compare against: a folder or a job id.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The other run.")],
    as_json: Json = False,
    price_per_kwh: Price = None,
    currency: Currency = "",
    co2_g_per_kwh: Co2 = None,
) -> None:
    """Show how time, energy and settings differ between two runs."""
    from hpctune.analysis.finding import find_run
    from hpctune.views.commands import compare_runs
    from hpctune.views.tariff import Tariff

    compare_runs(find_run(a), find_run(b), Tariff(price_per_kwh, currency, co2_g_per_kwh), as_json)
