import typer


def prolog() -> None:
    """For Slurm's Prolog: save the clocks, and let the job set them.

    Only a job that holds the whole node may do so.
    """
    from hpctune.privileged import run_hook

    raise typer.Exit(run_hook("prolog"))
