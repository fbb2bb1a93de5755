"""Keeps the name of a job or step, which srun would otherwise take from the wrapper.

srun names a step by --job-name, or else after its program. For a new job, SLURM_JOB_NAME comes between those
two. --job-name also replaces that variable in the ranks' environment, where `%x` in a file name reads it.
"""

import os
import re
from collections.abc import Mapping

from hpctune.slurm.launchers import line, srun
from hpctune.slurm.launchers.program import OptionReadings

_VARIABLE = "SLURM_JOB_NAME"


def insertions(
    words: list[str], positions: list[int], wrapper: list[str], environ: Mapping[str, str] | None
) -> list[tuple[int, list[str]]]:
    """What to put before which word, from the last to the first. Without `environ`, only the wrapper."""
    if "=" in wrapper[0]:  # env would take such a path for a variable.
        environ = None
    options = [] if environ is None else _name_options(words, positions, environ)
    if options and environ and _VARIABLE in environ:
        wrapper = ["/usr/bin/env", f"{_VARIABLE}={environ[_VARIABLE]}", *wrapper]
    found = [*options, *((position, wrapper) for position in positions)]
    return sorted(found, key=lambda each: each[0])[::-1]


def changes_job_variables(prefix: list[str]) -> bool:
    return any("SLURM_JOB" in word or word in ("-", "-i", "--ignore-environment") for word in prefix)


def _name_options(
    words: list[str], positions: list[int], environ: Mapping[str, str]
) -> list[tuple[int, list[str]]]:
    """One for each component of an srun line, or none where the user has named it or might have."""
    start = line.skip_prefixes(words, None)[0]
    if not positions or os.path.basename(words[start]) != "srun" or line.is_wrapped(words):
        return []
    if changes_job_variables(words[:start]):
        return []
    if _VARIABLE in environ and not _may_rename_step(words, environ):
        return []
    options = []
    for first in (
        index + 1 for index in range(start, positions[-1]) if index == start or words[index] == ":"
    ):
        position = next(position for position in positions if position >= first)
        name, flags = os.path.basename(words[position]), OptionReadings(words[first:position], srun.GRAMMAR)
        is_named = any(option.name in ("J", "job-name") for option in flags.options.values())
        if is_named or re.search(r"[$*?]", name):  # Only a shell knows what these signs stand for.
            return []
        options.append((first, [f"--job-name={name}"]))
    return options


def _may_rename_step(words: list[str], environ: Mapping[str, str]) -> bool:
    """Whether the variable names a job that exists already, and no file is named after it."""
    defaults = [value for name, value in environ.items() if name.startswith(("SLURM_", "SRUN_"))]
    return "SLURM_JOB_ID" in environ and not any(re.search(r"%\d*x", text) for text in [*words, *defaults])
