"""Finds the launcher and its programs among the words of a command."""

import itertools
import os

from hpctune.slurm.launchers import hydra, open_mpi, pals, srun
from hpctune.slurm.launchers.grammar import Grammar, UnsafeLineError, names
from hpctune.slurm.launchers.program import OptionReadings, find_executable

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
    colons = [index for index in range(start, len(words)) if words[index] == ":"]
    spans = [(before + 1, end) for before, end in itertools.pairwise([start, *colons, len(words)])]
    lines = [
        (grammar, {first: OptionReadings(words[first:end], grammar) for first, end in spans})
        for grammar in _possible_grammars(words[start], search_path)
    ]
    # Where the make is unknown, a launcher that does not know the options is not the one that was meant.
    known = [line for line in lines if not any(part.doubtful for part in line[1].values())]
    found = [_positions(words[start], *line, search_path) for line in known or lines]
    if any(positions != found[0] for positions in found):
        raise UnsafeLineError(name, "Open MPI and MPICH would read its options differently")
    return found[0]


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


def _positions(
    launcher: str, grammar: Grammar, parts: dict[int, OptionReadings], search_path: str | None
) -> list[int]:
    positions = []
    given: set[str] = set()
    for first, part in parts.items():
        given.update(option.name for option in part.options.values())
        if part.operands and is_wrapped(part.words[part.operands[0] :]):
            continue
        program = part.program(search_path) if part.operands else None
        for index, option in part.options.items():
            if option.name in grammar.refused and not (isinstance(program, int) and index > program):
                raise UnsafeLineError(launcher, f"{part.words[index]!r} {grammar.refused[option.name]}")
        if isinstance(program, str):
            raise UnsafeLineError(launcher, program)
        if program is not None:
            positions.append(first + program)
    if positions and grammar.copies_program_unless not in {"", *given}:
        reason = f"without --{grammar.copies_program_unless} it would run a copy of hpctune that cannot start"
        raise UnsafeLineError(launcher, reason)
    return positions


def is_wrapped(words: list[str]) -> bool:
    pairs = itertools.pairwise(words)
    return any(os.path.basename(word) == "hpctune" and following == "run" for word, following in pairs)
