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


class ProgramIdentity(NamedTuple):
    build_id: str
    script: str  # its path, "-m module" or "-c checksum"; empty for a compiled program
    name: str  # for people: "lmp", "python3.11 train.py"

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
        if script and not script.startswith("-") and os.path.exists(f"/proc/{pid}/cwd/{script}"):
            script = os.path.normpath(os.path.join(os.readlink(f"/proc/{pid}/cwd"), script))
        script = _printable(script)
        shown = "-c" if script.startswith("-c ") else os.path.basename(script)
        return ProgramIdentity(loaded[0].build_id if loaded else name, script, f"{name} {shown}".strip())
    return None


def script_of(program: str, arguments: list[str]) -> str:
    if re.fullmatch(_PYTHON, program):
        return _python_script(arguments)
    if not re.fullmatch(_OTHER_INTERPRETERS, program):
        return ""
    for before, word in zip(["", *arguments], arguments, strict=False):
        if before in ("-c", "-e"):
            return _inline(word)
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
