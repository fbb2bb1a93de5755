"""`hpctune learned`"""

from pathlib import Path
from typing import Annotated

import typer

from hpctune.cli.json_option import Json
from hpctune.model.errors import HpctuneError

app = typer.Typer(rich_markup_mode=None)

WHICH = "An id from the list, or a program's name."


@app.callback(invoke_without_command=True)
def learned(context: typer.Context, as_json: Json = False) -> None:
    """List, forget or export the settings that earlier runs learned."""
    if context.invoked_subcommand is None:
        list_learned(None, as_json)


@app.command("list")
def list_learned(
    program: Annotated[str | None, typer.Argument(help=WHICH)] = None, as_json: Json = False
) -> None:
    """Show each program's regions and their settings."""
    from hpctune.store.learned import find
    from hpctune.views.learned import show_learned

    show_learned(find(program), as_json)


@app.command()
def forget(
    program: Annotated[str | None, typer.Argument(help=WHICH)] = None,
    forget_all: Annotated[bool, typer.Option("--all", help="Forget every program.")] = False,
    as_json: Json = False,
) -> None:
    """Delete what was learned, so that the next run starts afresh."""
    from hpctune.store import learned as store
    from hpctune.views.learned import show_forgotten

    if program is None and not forget_all:
        raise HpctuneError("say what to forget: a program or id from `hpctune learned`, or --all.")
    files = store.find(program)
    store.forget(files)
    show_forgotten(files, as_json)


@app.command()
def export(
    program: Annotated[str, typer.Argument(help=WHICH)],
    file: Annotated[Path, typer.Argument(help="The tuning model to write.")],
    as_json: Json = False,
) -> None:
    """Write a tuning model, for `hpctune run --policy static --tuning-model FILE`."""
    from hpctune.store import learned as store
    from hpctune.views.learned import show_exported

    first, *others = store.find(program)
    if others:
        ids = ", ".join(path.stem for path in (first, *others))
        raise HpctuneError(f"{program!r} has maps for several builds or CPU models: give one id of {ids}.")
    show_exported(file, store.write_tuning_model(file, store.read_file(first)), as_json)
