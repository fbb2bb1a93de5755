import typer


def prolog() -> None:
    """For Slurm's Prolog: save the settings and lend the knobs.

    They are lent only to a job that holds the whole node.
    """
    from hpctune.privileged import run_hook

    raise typer.Exit(run_hook("prolog"))
