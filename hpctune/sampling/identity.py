"""Tells one program from another: by its build, and for an interpreter by what it runs."""

import os
import re
import zlib
from contextlib import suppress
from typing import NamedTuple

from hpctune.sampling.memory import live_id, read_mappings
from hpctune.sampling.modules import Modules
from hpctune.sampling.threads import read_proc_file

_PYTHON = r"(platform-)?(python|pypy)[\d.]*[dmt]*|pyMPI|pv(python|batch)"
_OTHER_INTERPRETERS = r"(ba|da|k|z)?sh|perl[\d.]*|ruby[\d.]*|julia|lua[\w.]*|node|R|octave.*|tclsh[\d.]*|java"
_PYTHON_RUNNERS = ("mpi4py", "mpi4py.futures", "mpi4py.run", "cProfile")  # they only start what follows
_JULIA_OPTION_WITH_VALUE = r"-[tpJLC]|--(threads|gcthreads|procs|sysimage|load|cpu-target|machine-file)"
# Programs, scripts and modules whose task is to prepare for another program and start it.
_LAUNCHER = (
    r"torchrun|torchx|accelerate(-launch)?|deepspeed|ds|horovodrun|colossalai"
    r"|uvx?|pixi|poetry|pipenv|pdm|hatch|pip[\d.]*|conda|(micro)?mamba|spack|lmod|modulecmd\S*"
    r"|-m (torch\.distributed\.(run|launch)|accelerate\.commands\S*|deepspeed\S*|uv|pip|conda)"
)


class ProgramIdentity(NamedTuple):
    build_id: str
    script: str  # its path, "-m module" or "-c checksum"; empty for a compiled program
    name: str  # for people: "lmp", "python3.11 train.py"
    is_launcher: bool  # then `script` is the one that it was told to run, if its arguments show that

    @property
    def key(self) -> str:
        """The same in every run of this program."""
        return f"{self.build_id} {self.script}" if self.script else self.build_id


def identify_program(pid: int, modules: Modules) -> ProgramIdentity | None:
    """None once the process has ended. Reads none of its memory."""
    pid = live_id(pid)
    with suppress(OSError):
        path = os.readlink(f"/proc/{pid}/exe")
        name = _printable(os.path.basename(path.removesuffix(" (deleted)")))
        code = (part for part in read_mappings(pid, True, os.fsencode(path)) if part.path == path)
        loaded = next(filter(None, (modules.load(pid, part) for part in code)), None)
        arguments = os.fsdecode(read_proc_file(f"{pid}/cmdline")).split("\0")[1:-1]
        script = script_of(name, arguments)
        is_launcher = bool(re.fullmatch(_LAUNCHER, os.path.basename(script) or name))
        if is_launcher:
            script = next((word for word in arguments if word.endswith(".py")), script)
        if script and not script.startswith("-") and os.path.exists(f"/proc/{pid}/cwd/{script}"):
            script = os.path.normpath(os.path.join(os.readlink(f"/proc/{pid}/cwd"), script))
        script = _printable(script)
        shown = "-c" if script.startswith("-c ") else os.path.basename(script)
        build_id = loaded[0].build_id if loaded else name
        return ProgramIdentity(build_id, script, f"{name} {shown}".strip(), is_launcher)
    return None


def script_of(program: str, arguments: list[str]) -> str:
    if re.fullmatch(_PYTHON, program):
        return _python_script(arguments)
    if not re.fullmatch(_OTHER_INTERPRETERS, program):
        return ""
    for before, word in zip(["", *arguments], arguments, strict=False):
        if before in ("-c", "-e"):
            return _inline(word)
        if program == "julia" and re.fullmatch(_JULIA_OPTION_WITH_VALUE, before):
            continue
        if word.startswith("--file="):  # as Rscript starts R
            return word.removeprefix("--file=")
        if not (word.startswith("-") or word.isdigit()):
            return word
    return ""


def _python_script(arguments: list[str]) -> str:
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            return word
        if word == "--check-hash-based-pycs":
            next(words, "")
        elif option := re.fullmatch(r"(?s)-[bBdEiIOPqRsSuvx]*([cmWXo])(.*)", word):
            value = option[2] or next(words, "")
            if option[1] == "c":
                return _inline(value)
            if option[1] == "m" and value not in _PYTHON_RUNNERS:
                return f"-m {value}"
    return ""


def _inline(code: str) -> str:
    return f"-c {zlib.crc32(os.fsencode(code)):08x}"


def _printable(text: str) -> str:
    return os.fsencode(text).decode(errors="replace")
