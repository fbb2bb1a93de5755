"""The options that `phases`, `train` and `evaluate` share."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hpctune.phases.options import DETECTOR_NAMES
from hpctune.power_logs.options import LogOptions

Method = Annotated[
    str, Option(metavar="default|paper", help="hpctune's own method, or that of Granados et al. (2016).")
]
Seed = Annotated[int, Option(metavar="N", help="Seed of the random choices.")]
DftSamples = Annotated[
    int,
    Option(
        metavar="N",
        help="For --method paper: each phase is cut or padded to N samples for its Fourier transform. "
        "0 keeps its length.",
    ),
]
Detector = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help=f"How changes in power are found, with no model or with --method paper: "
        f"{', '.join(DETECTOR_NAMES)}.",
    ),
]
AdjacentOnly = Annotated[
    bool,
    Option("--adjacent-only", help="For --method paper: a phase may only join neighbouring change points."),
]
Unknown = Annotated[
    bool, Option("--unknown/--no-unknown", help="Where no label fits, say `unknown` or give the nearest.")
]

Labelled = Annotated[
    list[Path], Argument(metavar="LABELLED", help="Tables of labelled traces, or run folders.")
]

# Each field of the log reader's options: its type, and its flag's metavar and help.
LOG_FLAGS: dict[str, tuple[Any, str, str]] = {
    "time_column": (str, "NAME", "The column with the time."),
    "power_column": (str, "NAME", "The column with the power."),
    "energy_column": (str, "NAME", "The column with the energy."),
    "time_unit": (str, "UNIT", "The unit of time: s, ms, us, ns, min, h or d."),
    "power_unit": (str, "UNIT", "The unit of power: W, mW, uW, kW or MW."),
    "energy_unit": (str, "UNIT", "The unit of energy: J, mJ, uJ, kJ, MJ, mWh, Wh or kWh."),
    "energy_kind": (str, "counter|interval", "Whether energy is a running total, or each row's own."),
    "period_s": (float, "SECONDS", "The time between samples, in a log with no times."),
    "where": (list[str], "COLUMN=VALUE", "Read only these rows. May be repeated."),
    "decimal": (str, ".|,", "The decimal mark."),
    "time_format": (str, "FORMAT", "How dates are written, as in '%d/%m/%Y %H:%M:%S'."),
    "sum": (bool, "", "Add up the log's series, such as its GPUs."),
}


def with_log_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the reader's flags in place of the command's `log` parameter, and gather them into it."""

    @wraps(command)
    def gathered(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in LOG_FLAGS}
        given["where"] = tuple(given["where"] or ())
        given["sum"] = bool(given["sum"])
        command(**arguments, log=LogOptions(**given))

    parameters = [parameter for name, parameter in signature(command).parameters.items() if name != "log"]
    for name, (kind, metavar, meaning) in LOG_FLAGS.items():
        option = Option(
            "--" + name.removesuffix("_s").replace("_", "-"), metavar=metavar or None, help=meaning
        )
        parameters.append(
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])
        )
    gathered.__dict__["__signature__"] = Signature(parameters)
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered
