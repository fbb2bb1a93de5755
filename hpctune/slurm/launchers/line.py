"""Finds the launcher and its programs among the words of a command."""

import itertools
import os

from hpctune.slurm.launchers import hydra, open_mpi, pals, srun
from hpctune.slurm.launchers.grammar import Grammar, Option, UnsafeLineError, names

# By the name of the command, or of the file that it links to.
_GRAMMARS = {
    "srun": srun.GRAMMAR,
    **dict.fromkeys(names("orterun prterun oshrun mpirun.openmpi mpiexec.openmpi"), open_mpi.GRAMMAR),
    **dict.fromkeys(names("mpiexec.hydra mpirun.mpich mpiexec.mpich"), hydra.GRAMMAR),
}
_SHARED_NAMES = names("mpirun mpiexec")
_UNREAD_LAUNCHERS = names("aprun ibrun jsrun mpirun_rsh")
_ALLOCATORS = names("salloc sbatch")
LAUNCHER_NAMES = _SHARED_NAMES.union(_GRAMMARS, _UNREAD_LAUNCHERS)

# Commands that run another: their options that take the next word, and their operands before it.
_PREFIXES = {
    "chrt": (names("-T -P -D"), 1),
    "command": (names(""), 0),
    "env": (names("-u --unset -C --chdir"), 0),
    "exec": (names("-a"), 0),
    "ionice": (names("-c --class -n --classdata"), 0),
    "nice": (names("-n --adjustment"), 0),
    "nohup": (names(""), 0),
    "numactl": (names("-C -N -i -m -p --physcpubind --cpunodebind --interleave --membind --preferred"), 0),
    "setsid": (names(""), 0),
    "stdbuf": (names("-i -o -e --input --output --error"), 0),
    "taskset": (names(""), 1),
    "time": (names("-f --format -o --output"), 0),
    "timeout": (names("-k --kill-after -s --signal"), 1),
}


def skip_prefixes(words: list[str], search_path: str | None) -> tuple[int, str | None]:
    """The index of the command behind `env A=1 nice` and the like, and the PATH that it will have."""
    index = 0
    while index < len(words):
        name, equals, value = words[index].partition("=")
        prefix = _PREFIXES.get(os.path.basename(words[index]))
        if equals and name.isidentifier():
            search_path = value if name == "PATH" else search_path
            index += 1
        elif prefix:
            valued, operands = prefix
            index += 1
            while index < len(words) and words[index].startswith("-"):
                index += 2 if words[index] in valued else 1
            index += operands
        else:
            return index, search_path
    return len(words), search_path


def find_programs(words: list[str], search_path: str | None) -> list[int] | None:
    """The positions of the programs that still need a wrapper; None if the words start no launcher."""
    start, search_path = skip_prefixes(words, search_path)
    name = os.path.basename(words[start]) if start < len(words) else ""
    if name in _ALLOCATORS:
        raise UnsafeLineError("srun", f"{name} stands before it")
    if name not in LAUNCHER_NAMES:
        return None
    if name in _UNREAD_LAUNCHERS:
        raise UnsafeLineError(name, "hpctune does not know its options")
    readings, refusals = [], []
    for grammar in _possible_grammars(words[start], search_path):
        try:
            readings.append(_read_line(words, start, grammar, search_path))
        except UnsafeLineError as refusal:
            refusals.append(refusal)
    if not readings:
        raise refusals[0]
    if any(reading != readings[0] for reading in readings):
        raise UnsafeLineError(name, "Open MPI and MPICH would read its options differently")
    return readings[0]


def find_executable(word: str, search_path: str | None) -> str | None:
    """Like shutil.which, whose import costs each rank more than all of this package."""
    folders = [""] if "/" in word else (search_path or os.defpath).split(os.pathsep)
    paths = (os.path.join(folder, word) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _possible_grammars(launcher: str, search_path: str | None) -> list[Grammar]:
    path = os.path.realpath(find_executable(launcher, search_path) or launcher)
    folder, real_name = os.path.split(path)
    if grammar := _GRAMMARS.get(os.path.basename(launcher)) or _GRAMMARS.get(real_name):
        return [grammar]
    if "pals" in folder.split("/"):
        return [pals.GRAMMAR]
    # Intel's mpirun is a script and that of Open MPI 5 a program, each beside the real launcher.
    neighbours = {"mpiexec.hydra": hydra.GRAMMAR, "ompi_info": open_mpi.GRAMMAR}
    beside = [grammar for name, grammar in neighbours.items() if os.path.exists(os.path.join(folder, name))]
    return beside or list(neighbours.values())


def _read_line(words: list[str], start: int, grammar: Grammar, search_path: str | None) -> list[int]:
    colons = [index for index in range(start, len(words)) if words[index] == ":"]
    positions = []
    given: set[str] = set()
    for before, end in zip([start, *colons], [*colons, len(words)], strict=True):
        part = words[before + 1 : end]
        options, index = _read_options(part, grammar)
        given.update(option.name for _, option in options)
        if is_wrapped(part[index:]):
            continue
        for word, option in options:
            if option.name in grammar.refused:
                raise UnsafeLineError(words[start], f"{word!r} {grammar.refused[option.name]}")
        if index >= len(part):
            continue
        if options and options[-1][1].values is None and not _has_one_executable(part[index:], search_path):
            reason = f"{part[index]!r} could be the program or the value of {options[-1][0]!r}"
            raise UnsafeLineError(words[start], reason)
        positions.append(before + 1 + index)
    if positions and grammar.copies_program_unless not in {"", *given}:
        reason = f"without --{grammar.copies_program_unless} it would run a copy of hpctune that cannot start"
        raise UnsafeLineError(words[start], reason)
    return positions


def _read_options(part: list[str], grammar: Grammar) -> tuple[list[tuple[str, Option]], int]:
    """The options, each with its word, and the index that follows them."""
    options: list[tuple[str, Option]] = []
    index = 0
    while index < len(part) and part[index].startswith("-") and part[index] != "-":
        word, following = part[index], "".join(part[index + 1 : index + 2])
        option = Option(word, 0) if word == "--" else grammar.read_option(word, following)
        options.append((word, option))
        index += 1 + (option.values or 0)
        if word == "--":
            break
    return options, index


def _has_one_executable(words: list[str], search_path: str | None) -> bool:
    """Whether the first word names an executable, and no other does."""
    first, *others = (find_executable(word, f"{search_path or os.defpath}:.") for word in words)
    return bool(first) and not any(others)


def is_wrapped(words: list[str]) -> bool:
    pairs = itertools.pairwise(words)
    return any(os.path.basename(word) == "hpctune" and following == "run" for word, following in pairs)
