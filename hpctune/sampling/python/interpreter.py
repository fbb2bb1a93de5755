"""Walks the frames of a CPython that keeps running meanwhile, so any pointer may be stale."""

import os
import re
from itertools import pairwise
from typing import NamedTuple

from hpctune.sampling.binary.module import Module
from hpctune.sampling.memory import Mapping, read_mappings, read_memory
from hpctune.sampling.modules import Modules
from hpctune.sampling.python.layout import RUNTIME_HEAD_BYTES, InterpreterLayout, layout_of
from hpctune.sampling.python.objects import TAG_BITS, ObjectReader, TornError, word
from hpctune.sampling.sampler import Frame

# The last two first appeared in 3.9 and 3.10, which have no Py_Version.
_SYMBOLS = ("_PyRuntime", "PyCode_Type", "PyEval_EvalCode", "Py_Version", "PyCMethod_New", "Py_NewRef")
_DEFINING_SYMBOLS = ("PyCode_Type", "PyEval_EvalCode")
_LEAST_CODE_BYTES = 1 << 19  # CPython has three times as much.
_TYPE_HEAD_BYTES = 48  # A type object's name is among these, in free-threaded builds too.

MAX_FRAMES = 1024
MAX_THREADS = 4096
_PTHREAD_BYTES = 1024  # glibc keeps a thread's kernel id within this much of its pthread_t.
_FIRST_DUMMY_OWNER = 3  # from 3.12 on, such a frame stands for a native call of the evaluation loop
_GENERATOR_FLAGS = 0x20 | 0x80 | 0x200  # generator, coroutine, asynchronous generator
_REUSES_OF_NAMES = 10
_MAX_CONFIRMED = 20_000
_HIDDEN_FILES = ("<frozen importlib", "<frozen runpy", "<frozen zipimport")
_LIBRARY_PATH = re.compile(r"^<frozen |/(site|dist)-packages/|/lib(64)?/python3")


class CallSite(NamedTuple):
    frame: Frame
    identity: int  # the address of its code object; for a native call, its return address


class RunningFrame(NamedTuple):
    address: int
    code: int
    frame: Frame


class _RawFrame(NamedTuple):
    address: int
    code: int  # 0 for a dummy
    is_entry: bool  # a native call of the evaluation loop begins here


PythonStack = list[list[CallSite]]  # outermost first: one list for each native call of the evaluation loop


class UnknownVersionError(Exception):
    """Holds the version, for people."""


def mapped_interpreter(pid: int, modules: Modules, examined: set[Mapping]) -> str | None:
    """The name of the file in the process that holds a CPython. Adds those that hold none to `examined`."""
    mappings = [mapping for mapping in read_mappings(pid, only_code=True) if mapping not in examined]
    # The likeliest go first, since the symbols of a large library take a while to search.
    for mapping in sorted(mappings, key=lambda mapping: "python" not in mapping.file_name):
        if mapping.end - mapping.start >= _LEAST_CODE_BYTES and (loaded := modules.load(pid, mapping)):
            if len(loaded[0].addresses_of(*_DEFINING_SYMBOLS)) == len(_DEFINING_SYMBOLS):
                return mapping.file_name
            examined.add(mapping)
    return None


def find_interpreter(pid: int, module_name: str, modules: Modules) -> "Interpreter | None":
    """None unless the file of that name in the process is a running CPython, and can be read just now."""
    # Tracers and debuggers map a file a second time, and that copy never runs.
    for mapping in read_mappings(pid, only_code=True):
        if mapping.file_name == module_name and (loaded := modules.load(pid, mapping)):
            interpreter = _interpreter_at(pid, *loaded)
            if interpreter and interpreter.has_started():
                return interpreter
    return None


def _interpreter_at(pid: int, module: Module, bias: int) -> "Interpreter | None":
    symbols = {name: bias + address for name, address in module.addresses_of(*_SYMBOLS).items()}
    if not symbols.keys() >= set(_DEFINING_SYMBOLS) or not _is_code_type(pid, symbols["PyCode_Type"]):
        return None
    if not {"_PyRuntime", "PyCMethod_New"} <= symbols.keys():
        raise UnknownVersionError("3.8 or older")
    head = read_memory(pid, symbols["_PyRuntime"], RUNTIME_HEAD_BYTES)
    minor = 10 if "Py_NewRef" in symbols else 9
    if "Py_Version" in symbols:
        minor = int.from_bytes(read_memory(pid, symbols["Py_Version"] + 2, 1))
    if not (head and minor):
        return None
    if layout := layout_of(minor, head):
        return Interpreter(pid, layout, symbols["_PyRuntime"], symbols["PyCode_Type"])
    raise UnknownVersionError(f"3.{minor}")


def _is_code_type(pid: int, address: int) -> bool:
    head = read_memory(pid, address, _TYPE_HEAD_BYTES)
    return any(read_memory(pid, word(head, at), 5) == b"code\0" for at in range(0, len(head) - 7, 8))


class Interpreter:
    def __init__(self, pid: int, layout: InterpreterLayout, runtime: int, code_type: int) -> None:
        self._pid, self._layout, self._runtime, self._code_type = pid, layout, runtime, code_type
        self._frame_bytes = max(
            layout.frame_previous + 8, layout.frame_code + 8, (layout.frame_entry_flag or 0) + 1
        )
        self._states: dict[int, int] = {}
        self._tid_in_pthread: int | None = None
        self._calls: dict[int, CallSite | None] = {}
        self.objects = ObjectReader(pid, layout)
        self._walks = 0
        self._confirmed: set[tuple[int, int]] = set()  # code of callee and caller

    def copy(self) -> "Interpreter":
        """For use by another thread."""
        return Interpreter(self._pid, self._layout, self._runtime, self._code_type)

    def has_started(self) -> bool:
        return any(read_memory(self._pid, self._runtime + self._layout.runtime_interpreter, 8))

    def stack(self, tid: int) -> PythonStack:
        """Empty for a thread that runs no Python code. Raises TornError if the stack moved meanwhile."""
        frames = self._walk(tid)
        if doubtful := self._doubtful_calls(frames):
            # Functions may return between two reads, and the memory of a caller then holds another, or none.
            first, frames = doubtful, self._walk(tid)
            doubtful = self._doubtful_calls(frames)
            if len(self._confirmed) > _MAX_CONFIRMED:
                self._confirmed.clear()
            self._confirmed |= first.keys() & doubtful.keys()
            frames = frames[max((doubtful[call] + 1 for call in doubtful.keys() - first), default=0) :]
            if doubtful and not frames:
                raise TornError("the frames do not reach their root")
        # A freed code object's address is soon reused, so only names from the last walk are trusted.
        self._walks += 1
        known = self._calls if self._walks % _REUSES_OF_NAMES else {}
        seen: dict[int, CallSite | None] = {}
        stack: PythonStack = []
        calls: list[CallSite] = []
        for _, code, is_entry in frames:
            if code:
                if code not in seen:
                    seen[code] = known[code] if code in known else self._call(code)
                if call := seen[code]:
                    calls.append(call)
            if is_entry:
                stack.append(calls[::-1])
                calls = []
        if calls or (frames and frames[-1].code and self._is_generator(frames[-1].code)):
            raise TornError("a generator yielded, and so forgot its caller")
        self._calls = seen
        return stack[::-1]

    def running_frames(self, tid: int) -> list[RunningFrame]:
        """Outermost first. Only those that the previous call gave too are sure to be real."""
        frames = [frame for frame in reversed(self._walk(tid)) if frame.code]
        known = self._calls
        self._calls = {
            code: known[code] if code in known else self._call(code)
            for code in {each.code for each in frames}
        }
        return [
            RunningFrame(address, code, call.frame)
            for address, code, _ in frames
            if (call := self._calls[code])
        ]

    def _walk(self, tid: int) -> list[_RawFrame]:
        """Innermost first."""
        self.objects.refresh()
        layout, address = self._layout, self._thread_state(tid)
        for offset in layout.thread_frame:
            address = address and self.objects.pointer(address + offset)
        frames: list[_RawFrame] = []
        while address:
            if len(frames) >= MAX_FRAMES:
                raise TornError("the frames do not end")
            frame = self.objects.read(address, self._frame_bytes)
            if layout.minor < 11 and not word(frame, 0):  # Nothing refers to the frame any longer.
                raise TornError("a function has returned")
            flag = 1 if layout.frame_entry_flag is None else frame[layout.frame_entry_flag]
            is_dummy = layout.minor >= 12 and flag >= _FIRST_DUMMY_OWNER
            code = 0 if is_dummy else word(frame, layout.frame_code) & ~TAG_BITS
            frames.append(_RawFrame(address, code, is_dummy or (layout.minor < 12 and flag > 0)))
            address = word(frame, layout.frame_previous)
        # From 3.15 on, every thread's chain ends in a further dummy, which stands for no native call.
        return frames[:-1] if layout.minor >= 15 else frames

    def _doubtful_calls(self, frames: list[_RawFrame]) -> dict[tuple[int, int], int]:
        """The pairs of callee and caller that no two walks in a row have shown, with the callee's place."""
        places = [index for index, frame in enumerate(frames) if frame.code]
        calls = pairwise([*(frames[index].code for index in places), 0])
        return {call: index for call, index in zip(calls, places, strict=True) if call not in self._confirmed}

    def _is_generator(self, code: int) -> bool:
        flags = self._layout.code_flags
        return flags is not None and bool(self.objects.pointer(code + flags) & _GENERATOR_FLAGS)

    def _call(self, code: int) -> CallSite | None:
        """None for the machinery of `import` and `python -m`."""
        layout = self._layout
        fields = self.objects.read(code, max(layout.code_file, layout.code_name) + 8)
        if word(fields, layout.object_type) != self._code_type:
            raise TornError("not a code object")
        path = self.objects.text(word(fields, layout.code_file))
        name = self.objects.text(word(fields, layout.code_name))
        folder, file = os.path.split(path)
        if path.startswith(_HIDDEN_FILES) or file == "runpy.py":
            return None
        if file in ("__init__.py", "__main__.py"):
            file = os.path.join(os.path.basename(folder), file)
        is_library = _LIBRARY_PATH.search(path) is not None
        shown = file if name == "<module>" else name
        return CallSite(Frame(shown, file, kind="python", is_library=is_library), code)

    def _thread_state(self, tid: int) -> int:
        state = self._states.get(tid, 0)
        if not state or self._tid_of(state) != tid:
            self._states = {self._tid_of(state): state for state in self._thread_states()}
        return self._states.get(tid, 0)

    def _thread_states(self) -> list[int]:
        """Newest first, so the main thread comes last."""
        pointer, layout = self.objects.pointer, self._layout
        interpreter = pointer(self._runtime + layout.runtime_interpreter)
        state = interpreter and pointer(interpreter + layout.interpreter_threads)
        states: list[int] = []
        while state and len(states) < MAX_THREADS:
            states.append(state)
            state = pointer(state + layout.thread_next)
        if states and layout.minor < 11 and self._tid_in_pthread is None:
            # Its place differs between C libraries and machines; the main thread's id is known.
            main = self.objects.read(pointer(states[-1] + layout.thread_id), _PTHREAD_BYTES)
            fields = memoryview(main).cast("i").tolist()
            self._tid_in_pthread = 4 * fields.index(self._pid) if self._pid in fields else None
        return states

    def _tid_of(self, state: int) -> int:
        thread_id = self.objects.pointer(state + self._layout.thread_id)
        if self._layout.minor >= 11:
            return thread_id
        if self._tid_in_pthread is None:
            raise TornError("no thread id")
        return self.objects.pointer(thread_id + self._tid_in_pthread) & 0xFFFFFFFF
