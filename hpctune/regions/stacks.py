"""From a raw stack to the calls that matter: no start-up code, no runtime internals, no recursion."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from hpctune.sampling.sampler import Frame

WAIT = "[wait]"
CUT_OFF = "[cut off]"

GpuCall = Literal["", "sync", "launch", "poll", "other"]
_Role = Literal["gpu", "mpi", "foreign call", "openmp", "libc", "start-up", "program"]

_MPI_MODULE = re.compile(
    r"lib(p?mpi|mpich|open-pal|open-rte)(_?(fort|cxx|mpifh|usempi|cray|gnu|intel)\w*)?[.\-]|mca_|MPI\."
)
_MPI_NAME = re.compile(r"P?MPI_[A-Z][a-z]")
_POLLING_NAME = re.compile(r"(?i)(p|o)?mpi_(test|iprobe|improbe|request_get_status|request_default_test)")
_OPENMP_MODULE = re.compile(r"lib(gomp|omp|iomp5|nvomp|craymp)[.\-]")
_OPENMP_NAME = re.compile(r"GOMP_|gomp_|__kmp")
_GPU_MODULE = re.compile(r"lib(cuda|cudart|amdhip64|hsa-runtime64|[nr]ccl|ze_loader|ze_intel_gpu)[.\-]")
_GPU_NAME = re.compile(r"(__)?(cuda|hip)[A-Z][a-z]")  # for a runtime that is linked statically
_GPU_CALLS: dict[GpuCall, re.Pattern[str]] = {
    "sync": re.compile(r"(cuda|cu|hip|ze)\w*(Synchronize|Memcpy)"),
    "launch": re.compile(r"(__)?(cuda|cu|hip|ze)\w*Launch"),
    "poll": re.compile(r"(cuda|cu|hip|ze)\w*Query"),
}
# Every foreign call passes through these, so they say nothing of which it is.
_FOREIGN_CALL_MODULE = re.compile(r"libffi[.\-]|_ctypes\.|_cffi_backend\.")
_START_NAME = re.compile(r"_start$|__libc_start|(__)?clone3?$|start_thread$|thread_start$")


class SimplifiedStack(NamedTuple):
    frames: tuple[Frame, ...]  # a wait is one last frame called WAIT
    outlined: frozenset[str]  # the bodies of OpenMP constructs, and nameless code that Python calls
    recursive: frozenset[str]
    polling: bool  # the wait is a call that returns at once, such as MPI_Test
    worker: bool  # an OpenMP worker's stack, which lacks the function that opened the construct
    gpu: GpuCall = ""  # what the wait is, if it is a GPU's. A sync or launch is kept as the frame above it


@lru_cache(maxsize=256)  # The call tree and the activity log both ask, and most stacks recur.
def simplify(frames: tuple[Frame, ...], complete: bool) -> SimplifiedStack:
    if complete:
        frames = _without_start_up(frames)
    kept: list[Frame] = []
    depth_of: dict[str, int] = {}
    outlined, recursive = set(), set()
    in_openmp = in_mpi = in_python = polling = False
    gpu: GpuCall = ""
    for frame in frames:
        role = _role(frame)
        if role == "gpu":
            gpu = next((kind for kind, name in _GPU_CALLS.items() if name.match(frame.name)), "other")
            if gpu in ("sync", "launch"):
                kept.append(frame)
            break
        if role == "mpi":
            in_mpi, polling = True, bool(_POLLING_NAME.match(frame.name))
            break
        if role == "foreign call":
            continue
        if role == "openmp" or (in_openmp and role == "libc"):
            in_openmp = True
            continue
        if frame.kind == "python":
            in_python = True
        if in_openmp or (in_python and "+0x" in frame.name):
            outlined.add(frame.name)
            in_openmp = False
        if kept and frame.name == kept[-1].name and frame.entry != kept[-1].entry:
            continue  # This is a part that the compiler split off, not a recursive call.
        if frame.name in depth_of:
            if frame.is_library and any(_is_users_python(each) for each in kept[depth_of[frame.name] :]):
                continue  # A framework calls back into itself, and the user's functions between must stay.
            recursive.add(frame.name)
            while kept[-1].name != frame.name:
                del depth_of[kept.pop().name]
        else:
            depth_of[frame.name] = len(kept)
            kept.append(frame)
    if in_mpi or in_openmp or gpu:
        kept.append(Frame(WAIT))
    worker = bool(frames) and _role(frames[0]) == "openmp"
    return SimplifiedStack(tuple(kept), frozenset(outlined), frozenset(recursive), polling, worker, gpu)


def _is_users_python(frame: Frame) -> bool:
    return frame.kind == "python" and not frame.is_library


@lru_cache(maxsize=4096)
def _role(frame: Frame) -> _Role:
    """Users name their programs, scripts and marks freely, so only compiled code can be a runtime's."""
    if frame.kind != "native":
        return "program"
    library = frame.module if ".so" in frame.module else ""
    if _GPU_MODULE.match(library) or _GPU_NAME.match(frame.name):
        return "gpu"
    if _MPI_MODULE.match(library) or _MPI_NAME.match(frame.name):
        return "mpi"
    if _FOREIGN_CALL_MODULE.match(library):
        return "foreign call"
    if _OPENMP_MODULE.match(library) or _OPENMP_NAME.match(frame.name):
        return "openmp"
    if frame.is_in_libc:
        return "libc"
    return "start-up" if _START_NAME.match(frame.name) else "program"


def _without_start_up(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    starts_main = any(frame.name.startswith("__libc_start") for frame in frames[:3])
    # A stripped program's _start has no name, but libc's frames follow it.
    first = 1 if starts_main and not frames[0].name.startswith("__libc_start") else 0
    while first < len(frames) and _role(frames[first]) in ("start-up", "libc"):
        first += 1
    rest = frames[first:]
    if not rest:
        return frames[-1:]
    if starts_main and "+0x" in rest[0].name and rest[0].module == frames[0].module:
        return (rest[0]._replace(name="main"), *rest[1:])
    return rest
