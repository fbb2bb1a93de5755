import typer


def epilog() -> None:
    """For Slurm's Epilog: take the clocks back and restore the node."""
    from hpctune.privileged import run_hook

    raise typer.Exit(run_hook("epilog"))
