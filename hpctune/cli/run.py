"""`hpctune run` as typer knows it, for `--help`, completion and the man page."""

import inspect
from typing import Annotated, Any

import typer

from hpctune.config.run_options import RunOptions, flag_name

USAGE = "[OPTIONS] -- PROGRAM [ARGUMENTS]..."


def run(**_: Any) -> None:
    """Run a program, tune its regions and log the node's power.

    A region is a function that runs long enough to get its own CPU and GPU clocks. Put the command after the
    launcher, so that it starts once per rank, or before the whole line:

    \b
        srun hpctune run -- ./app ARGUMENTS
        hpctune run -- srun -N4 ./app ARGUMENTS

    The program keeps its input, output, signals and exit status. If hpctune fails, the job goes on
    untuned.
    """
    # `__main__` sends every real call to launch.start; only a stray flag before `run` comes here.
    raise typer.BadParameter("`run` must be the first word after `hpctune`")


def _parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _option(name: str) -> inspect.Parameter:
    about = RunOptions.__annotations__[name].__metadata__[-1]
    default = getattr(RunOptions(), name)
    if isinstance(default, bool):
        return _parameter(
            name, Annotated[bool, typer.Option(help=about.description, show_default=False)], default
        )
    option = typer.Option(flag_name(name), metavar=about.title, help=about.description)
    return _parameter(name, Annotated[str | None, option], None if default in (None, "") else str(default))


_parameters = [_option(name) for name in RunOptions.__struct_fields__]
run.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
run.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
