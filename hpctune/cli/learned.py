"""`hpctune learned`"""

from pathlib import Path
from typing import Annotated

import typer

from hpctune.cli.options import Json
from hpctune.model.errors import HpctuneError

app = typer.Typer(rich_markup_mode=None)

WHICH = "A program's name, or its id in `hpctune learned`."
OneCase = Annotated[
    str | None,
    typer.Option("--case", metavar="NAME", help="Only this case. Each input of a program is a case."),
]


@app.callback(invoke_without_command=True)
def learned(context: typer.Context, case: OneCase = None, as_json: Json = False) -> None:
    """List, forget or export the clocks that earlier runs learned."""
    if context.invoked_subcommand is None:
        list_learned(None, case, as_json)
    # Passing over the option would make `learned --case A forget app` forget every case.
    elif any(_is_typed(context, name) for name in context.params):
        raise HpctuneError(f"put the options after `{context.invoked_subcommand}`, and not before it.")


def _is_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


@app.command("list")
def list_learned(
    program: Annotated[str | None, typer.Argument(help=WHICH)] = None,
    case: OneCase = None,
    as_json: Json = False,
) -> None:
    """Show each program's cases: their runs, savings and clocks."""
    from hpctune.store.learned import find
    from hpctune.views.learned import show_learned

    show_learned(find(program), case, as_json)


@app.command()
def forget(
    program: Annotated[str | None, typer.Argument(help=WHICH)] = None,
    forget_all: Annotated[bool, typer.Option("--all", help="Forget every program.")] = False,
    case: OneCase = None,
    as_json: Json = False,
) -> None:
    """Delete what was learned, so that the next run starts afresh."""
    from hpctune.store import learned as store
    from hpctune.views.learned import show_forgotten

    if program is None and not forget_all:
        raise HpctuneError("say what to forget: a program or id from `hpctune learned`, or --all.")
    show_forgotten(store.forget(store.find(program), case), case, as_json)


@app.command()
def export(
    program: Annotated[str, typer.Argument(help=WHICH)],
    file: Annotated[Path, typer.Argument(help="The file to write.")],
    case: OneCase = None,
    as_json: Json = False,
) -> None:
    """Write the learned clocks to a file, for `run --tuning-model`."""
    from hpctune.store import learned as store
    from hpctune.views.learned import show_exported

    first, *others = store.find(program)
    if others:
        ids = ", ".join(path.stem for path in (first, *others))
        raise HpctuneError(f"{program!r} was learned for several builds or CPU models: give one id of {ids}.")
    record = store.read_file(first)
    chosen = store.case_to_export(record, case)
    show_exported(file, store.write_tuning_model(file, record, chosen), chosen.name, as_json)
