"""Makes one stack of a thread's native frames and its Python frames."""

import re
from functools import lru_cache
from typing import NamedTuple

from hpctune.sampling.python.interpreter import CallSite, PythonStack
from hpctune.sampling.sampler import Frame

BETWEEN_PROGRAMS = Frame("[python]", kind="python")  # the interpreter starts, compiles or shuts down

_EVALUATION_LOOP = "_PyEval_EvalFrameDefault"
_RUNS_PYTHON = frozenset((_EVALUATION_LOOP, "PyEval_EvalCode", "Py_RunMain"))
_API_NAME = re.compile(r"_?Py[A-Z_]|py(main|run)_")


class MergedStack(NamedTuple):
    frames: tuple[Frame, ...]
    callers: tuple[int, ...]  # the identity of each frame, for placing marks
    is_embedded: bool  # another program calls the interpreter, and its frames come first


def interpreter_module(frames: tuple[Frame, ...]) -> str | None:
    # The search goes outwards, since a program called python may only start libpython.
    for frame in reversed(frames):
        if frame.name in _RUNS_PYTHON or _is_only_interpreter(frame.module):
            return frame.module
    return None


def merge(native: tuple[Frame, ...], complete: bool, python: PythonStack) -> MergedStack:
    """Replace the interpreter's own frames; keep those of the code around it and of what it calls."""
    host, *called = _foreign_runs(native)
    leaf = called.pop() if called else []
    # The two stacks were taken moments apart. Native calls between Python frames need both to agree.
    between = called if len(called) == len(python) - 1 else []
    calls = list(host) if complete else []
    for index, loop in enumerate(python):
        calls += loop
        if index < len(between):
            calls += between[index]
    if not any(python):
        calls.append(CallSite(BETWEEN_PROGRAMS, 0))
    frames, callers = zip(*calls, *leaf, strict=True)
    return MergedStack(frames, callers, complete and bool(host))


@lru_cache(maxsize=64)
def _foreign_runs(native: tuple[Frame, ...]) -> list[list[CallSite]]:
    """The frames that are not the interpreter's: before its first evaluation loop, then after each."""
    runs: list[list[CallSite]] = [[]]
    in_interpreter, module = False, interpreter_module(native)
    for frame in native:
        # A program that has the interpreter linked in keeps its own functions in the same file.
        is_linked_in = frame.module == module and _API_NAME.match(frame.name)
        if not (is_linked_in or _is_only_interpreter(frame.module)):
            if in_interpreter and len(runs) == 1:  # The interpreter called it while no Python code ran.
                runs.append([])
            runs[-1].append(CallSite(frame, frame.return_address))
        elif frame.name == _EVALUATION_LOOP:
            runs.append([])
        elif frame is not native[0]:  # A program's _start comes before libc's frames.
            in_interpreter = True
    # libc alone is start-up code, or the interpreter's own malloc and memcpy.
    return [[] if all(call.frame.is_in_libc for call in run) else run for run in runs]


@lru_cache(maxsize=1024)
def _is_only_interpreter(module: str) -> bool:
    return re.fullmatch(r"(lib|platform-)?python[\d.]*[dmt]*(\.so[\d.]*)?", module) is not None
