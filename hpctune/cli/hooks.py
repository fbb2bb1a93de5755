"""The commands that root runs, for `--help` and the man pages. `__main__` runs them without typer."""

import typer


def prolog() -> None:
    """For Slurm's Prolog: save the clocks, and let the job set them.

    Only a job that holds the whole node may do so.
    """
    _run("prolog")


def epilog() -> None:
    """For Slurm's Epilog: take the clocks back and restore the node."""
    _run("epilog")


def tick() -> None:
    """For root, each minute: read the energy counters for the ledger.

    The ledger is the site's record of each job's energy. The counters overflow within minutes, so without
    this command the energy of a longer job is not measured.
    """
    _run("tick")


def _run(hook: str) -> None:
    from hpctune.privileged import run_hook

    raise typer.Exit(run_hook(hook))
