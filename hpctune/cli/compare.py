"""`hpctune compare`"""

from typing import Annotated

import typer

from hpctune.cli.options import Co2, Currency, Json, Price
from hpctune.model.errors import HpctuneError


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Run folders or Slurm job ids.")],
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="RUN...", help="The runs to compare with, such as untuned ones."),
    ] = None,
    as_json: Json = False,
    price_per_kwh: Price = None,
    currency: Currency = "",
    co2_g_per_kwh: Co2 = None,
) -> None:
    """Show how two runs differ, or two groups of repeated runs.

    \b
        hpctune compare BEFORE AFTER
        hpctune compare tuned-* --against bare-*
    """
    from hpctune.analysis.comparison.changes import compare_groups
    from hpctune.analysis.comparison.repeats import find_repeats
    from hpctune.analysis.run_lookup import find_run
    from hpctune.views.comparison import Pair, print_groups
    from hpctune.views.console import print_json
    from hpctune.views.tariff import Tariff

    tariff = Tariff(price_per_kwh, currency, co2_g_per_kwh)
    if against:
        found = compare_groups(find_repeats(runs), find_repeats(against))
        if as_json:
            print_json(found)
        else:
            print_groups(found, tariff)
    elif len(runs) == 2:
        pair = Pair(find_run(runs[0]), find_run(runs[1]))
        if as_json:
            print_json(pair.as_json(tariff))
        else:
            pair.print(tariff)
    else:
        raise HpctuneError("give two runs, or two groups as in `hpctune compare tuned-* --against bare-*`.")


def spread_against(arguments: list[str]) -> list[str]:
    """Repeats the flag before each further word that follows it, since an option takes one value."""
    spread: list[str] = []
    for word in arguments:
        follows = spread[-2:-1] == ["--against"] or "".join(spread[-1:]).startswith("--against=")
        if follows and not word.startswith("-"):
            spread.append("--against")
        spread.append(word)
    return spread
