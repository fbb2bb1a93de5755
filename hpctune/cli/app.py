"""The command tree, and the one place where errors are printed."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from hpctune import __version__, config
from hpctune.cli import memory_limit
from hpctune.model.errors import HpctuneError

# Each but the hooks is a module here, with a function of the same name or a `typer.Typer` called `app`.
# They import what is heavy inside the function, which keeps `--help` quick.
COMMANDS = (
    "run", "report", "compare", "usage", "phases", "train", "evaluate", "learned",
    "simulate", "demo", "doctor", "prolog", "epilog", "tick", "restore",
)  # fmt: skip
# Root runs these, so neither the environment nor a user's file may steer them.
HOOKS = ("prolog", "epilog", "tick")
OTHER_SOURCES = (
    "An option can also be set in ~/.config/hpctune/config.toml, or by a variable: "
    "HPCTUNE_SOME_OPTION stands for --some-option."
)
# These start a program or set clocks, so they keep their own process and environment.
ON_THE_NODE = {"demo", "doctor", "restore", *HOOKS}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hpctune {__version__}")
        raise typer.Exit


def _show_include_dir(asked: bool) -> None:
    if asked:
        print(Path(__file__).parents[1] / "include")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
    include_dir: Annotated[
        bool,
        typer.Option(
            "--include-dir",
            callback=_show_include_dir,
            is_eager=True,
            help="Show the folder that holds hpctune.h and hpctune.f90, to mark steps in your code.",
        ),
    ] = False,
) -> None:
    """Make Slurm and MPI jobs use less energy, with no recompile. Start with: hpctune demo"""


def build() -> Any:
    """The whole command tree."""
    app = typer.Typer(
        name="hpctune", no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_root)
    for name in COMMANDS:
        module = import_module("hpctune.cli.hooks" if name in HOOKS else f"hpctune.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name, options_metavar=getattr(module, "USAGE", "[OPTIONS]"))(getattr(module, name))
    tree = typer.main.get_command(app)
    _hide_argument_types(tree)
    return tree


def _hide_argument_types(command: Any) -> None:
    """Typer would print Python's name for each, such as <list[str]>, and has no setting against that."""
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            parameter.display_type_rich = lambda ctx: None
    for subcommand in getattr(command, "commands", {}).values():
        _hide_argument_types(subcommand)


def _take_defaults(command: Any, name: str) -> None:
    """Let each option of a command come from the environment or a configuration file."""
    stored = config.file_options(name)
    defaults = {}
    for parameter in command.params:
        if parameter.param_type_name == "option":
            option = config.option_name(max(parameter.opts, key=len).lstrip("-"))
            # These two are too drastic to take effect without being typed.
            if (command.name, option) == ("forget", "all") or option == "publish":
                continue
            parameter.envvar = config.variable_name(option)
            parameter.show_envvar = parameter.envvar in os.environ  # The epilog stands for the others.
            if option in stored:
                defaults[parameter.name] = stored[option]
    command.context_settings["default_map"] = defaults
    command.epilog = OTHER_SOURCES
    for subcommand in getattr(command, "commands", {}).values():
        _take_defaults(subcommand, name)


def main(arguments: list[str]) -> int:
    return memory_limit.guarded(lambda: _run(arguments), may_fork=not ON_THE_NODE.intersection(arguments[:1]))


def _run(arguments: list[str]) -> int:
    tree = build()
    if arguments[:1] == ["compare"]:
        arguments = import_module("hpctune.cli.compare").spread_against(arguments)
    try:
        if arguments and arguments[0] in tree.commands and arguments[0] not in HOOKS:
            _take_defaults(tree.commands[arguments[0]], arguments[0])
        tree.main(arguments, prog_name="hpctune")
    except SystemExit as end:
        return int(end.code or 0)
    except HpctuneError as error:
        from hpctune.model.text import plain

        print(f"hpctune: {plain(error)}", file=sys.stderr)
        return 2
    return 0
