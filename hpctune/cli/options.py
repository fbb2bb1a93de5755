"""The options that several commands share."""

from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Price = Annotated[float | None, Option(metavar="PRICE", help="Price of a kWh, to show the cost.")]
Currency = Annotated[str, Option(metavar="NAME", help="Currency of that price.", show_default=False)]
Co2 = Annotated[float | None, Option(metavar="GRAMS", help="CO2 emitted for a kWh, to show emissions.")]
