"""Rewrites a launch line so that a wrapper starts each rank."""

import os
from collections.abc import Mapping

from hpctune.slurm.launchers import line, shell, step_name
from hpctune.slurm.launchers.grammar import UnsafeLineError
from hpctune.slurm.launchers.program import find_executable

__all__ = ["UnsafeLineError", "find_as_launcher", "wrap_ranks"]


def wrap_ranks(
    command: list[str], wrapper: list[str], environ: Mapping[str, str] | None = None
) -> list[str] | None:
    """Put `wrapper` before each program of a launch line; None if `command` starts no launcher.

    A line with nothing left to wrap comes back as it is. Raises HpctuneError, showing the per-rank form,
    where a rewrite might change what runs. Given the launcher's `environ`, it also keeps the name
    that srun would have given the job or step.
    """
    start, search_path = line.skip_prefixes(command, os.environ.get("PATH"))
    if start == len(command):
        return None
    positions = line.find_programs(command, search_path)
    if positions is None:
        if step_name.changes_job_variables(command[:start]):
            environ = None
        rewritten = shell.wrap_ranks(command[start:], wrapper, search_path, environ)
        return None if rewritten is None else command[:start] + rewritten
    if ":" in wrapper:
        raise UnsafeLineError(command[start], "an option of hpctune is a lone colon")
    rewritten = list(command)
    for position, words in step_name.insertions(command, positions, wrapper, environ):
        rewritten[position:position] = words
    return rewritten


def find_as_launcher(command: list[str]) -> list[str]:
    """Launchers look for a program in the working directory after PATH. So must a wrapper in their place."""
    program = command[0]
    if not find_executable(program, os.environ.get("PATH")) and find_executable(program, "."):
        return [f"./{program}", *command[1:]]
    return command
