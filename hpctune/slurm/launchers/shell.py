"""Launchers inside shell code: `sh -c 'srun ./app > log'` is rewritten, a script file is only read."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hpctune.slurm.launchers import line, step_name
from hpctune.slurm.launchers.grammar import UnsafeLineError, names
from hpctune.slurm.launchers.program import find_executable

_SHELLS = names("sh bash dash ksh zsh")
_KEYWORDS = names("if then elif else while until do ! {")
_LONGEST_SCRIPT_BYTES = 256 * 1024  # The rest of a longer script is not read.

_TOKEN = r"""(?xs)
      \#[^\n]* | \\\n
    | (?P<redirect> \d*+[<>][<>&|]*+ | &>>? )
    | (?P<end> [;&|()`\n] )
    | (?P<word> (?: [^\s;&|()<>`'"\\] | \\. | '[^']*+'? | "(?:[^"\\]|\\.)*+"? )++ )
"""
# With these, a launcher may run more than once, or be no more than text.
_NOT_STRAIGHT = r"<<|`|\$\(|\(\s*\)|\b(?:for|while|until|function)\s"


class _Launch(NamedTuple):
    """A simple command that starts a launcher."""

    launcher: str
    texts: list[str]  # its words, with their quotes removed
    offsets: list[int]  # where each begins in the code


def wrap_ranks(
    command: list[str], wrapper: list[str], search_path: str | None, environ: Mapping[str, str] | None
) -> list[str] | None:
    """As the package's `wrap_ranks`, for a command that may be a shell or a shell script."""
    if os.path.basename(command[0]) not in _SHELLS:
        script = _read_script(find_executable(command[0], search_path))
        first_line = script.partition("\n")[0]
        is_shell = first_line.startswith("#!") and not _SHELLS.isdisjoint(re.split(r"[/\s]", first_line))
        return _check_script(command, command[0], script) if is_shell else None
    index, inline = 1, False
    while index < len(command) and command[index].startswith(("-", "+")):
        letters = "" if command[index].startswith("--") else command[index]
        inline = inline or "c" in letters
        index += 2 if letters.endswith(("o", "O")) else 1
    if index >= len(command):
        return None
    if not inline:
        return _check_script(command, command[index], _read_script(command[index]))
    code = _rewrite(command[index], wrapper, search_path, environ)
    return None if code is None else [*command[:index], code, *command[index + 1 :]]


def _read_script(path: str | None) -> str:
    if path is None or not os.path.isfile(path):  # Reading a pipe would take the script from the shell.
        return ""
    try:
        with open(path, "rb") as file:
            start = file.read(4)
            return "" if start == b"\x7fELF" else os.fsdecode(start + file.read(_LONGEST_SCRIPT_BYTES))
    except OSError:
        return ""


def _check_script(command: list[str], name: str, script: str) -> list[str] | None:
    launches = list(_launches(script))
    for launch in launches:
        if not line.is_wrapped(launch.texts):
            raise UnsafeLineError(launch.launcher, f"it is called inside the script {name!r}")
    return command if launches else None


def _rewrite(
    code: str, wrapper: list[str], search_path: str | None, environ: Mapping[str, str] | None
) -> str | None:
    launches = list(_launches(code))
    bare = [launch for launch in launches if not line.is_wrapped(launch.texts)]
    if not bare:
        return code if launches else None
    launcher, texts, offsets = bare[0]
    if len(bare) > 1 or re.search(_NOT_STRAIGHT, code):
        raise UnsafeLineError(launcher, "the shell code around it may launch more than once")
    positions = line.find_programs(texts, search_path) or []
    for position in positions:
        # A variable may as well hold options as the program.
        if texts[position].startswith("$") and "/" not in texts[position]:
            raise UnsafeLineError(launcher, f"only the shell knows what {texts[position]!r} stands for")
    if "SLURM_JOB" in code:  # The code may set these variables.
        environ = None
    for position, words in step_name.insertions(texts, positions, wrapper, environ):
        code = f"{code[: offsets[position]]}{shlex.join(words)} {code[offsets[position] :]}"
    return code


def _launches(code: str) -> Iterator[_Launch]:
    if not any(name in code for name in line.LAUNCHER_NAMES):
        return
    for words in _simple_commands(code):
        texts = [_unquote(word[0]) for word in words]
        launcher, *rest = texts[line.skip_prefixes(texts, None)[0] :] or [""]
        # A launcher with no operand starts nothing: `mpirun --version`, `command -v srun`, a case pattern.
        if os.path.basename(launcher) in line.LAUNCHER_NAMES and any(text[:1] != "-" for text in rest):
            yield _Launch(launcher, texts, [word.start() for word in words])


def _simple_commands(code: str) -> Iterator[list[re.Match[str]]]:
    words: list[re.Match[str]] = []
    redirected = False
    for token in re.finditer(_TOKEN, code):
        if token["end"]:
            yield words
            words = []
        elif token["word"] and not redirected and (words or token["word"] not in _KEYWORDS):
            words.append(token)
        redirected = bool(token["redirect"])
    yield words


def _unquote(source: str) -> str:
    try:
        return "".join(shlex.split(source))
    except ValueError:  # The shell will report the open quote.
        return source
