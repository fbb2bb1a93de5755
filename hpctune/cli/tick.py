import typer


def tick() -> None:
    """For root, each minute: read the energy counters for the ledger.

    They wrap within minutes, so without this a longer job's energy is not measured.
    """
    from hpctune.privileged import run_hook

    raise typer.Exit(run_hook("tick"))
