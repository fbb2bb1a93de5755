import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from hpctune.sampling.python.merge import interpreter_module
from hpctune.sampling.sampler import Sample, SamplingNotice
from tests.support.annotated import AnnotatedJob, paths_to, samples_of

TARGET = str(Path(__file__).with_name("target.py"))
THIS_MINOR = sys.version_info.minor


def find_python(minor):
    """The running one, the system's, one of pyenv's or uv's, or one in a folder of $MORE_PYTHONS."""
    if minor == THIS_MINOR:
        return sys.executable
    patterns = (f".pyenv/versions/3.{minor}.*", f".local/share/uv/python/cpython-3.{minor}.*")
    found = [path for pattern in patterns for path in Path.home().glob(f"{pattern}/bin/python3")]
    python = (
        found[0]
        if found
        else shutil.which(f"python3.{minor}", path=f"{os.defpath}:{os.environ.get('MORE_PYTHONS', '')}")
    )
    return str(python or pytest.skip(f"needs CPython 3.{minor}"))


def only_path(samples, name):
    (path,) = paths_to(samples, name)
    return path


@pytest.mark.parametrize("minor", range(9, 15))
def test_python_functions_take_the_place_of_the_interpreter(minor):
    samples = samples_of(find_python(minor), TARGET, "chains")
    step = "Solver.step" if minor >= 11 else "step"
    for name in (step, "größe", "求解", "key", "generate", "recurse", "compress"):
        assert only_path(samples, name) == ("target.py", "chains", name)

    stacks = [sample for sample in samples if "chains" in [frame.name for frame in sample.frames]]
    assert len(stacks) > 0.7 * len(samples)
    assert all(sample.complete and not interpreter_module(sample.frames) for sample in stacks)
    assert {(sample.frames[1].module, sample.frames[1].kind) for sample in stacks} == {
        ("target.py", "python")
    }
    assert max([frame.name for frame in sample.frames].count("recurse") for sample in stacks) == 151
    # A running generator loses its caller when it yields, perhaps while its stack is being read.
    assert not [sample for sample in samples if sample.frames and "<genexpr>" in sample.frames[0].name]


@pytest.mark.parametrize("minor", sorted({10, THIS_MINOR, 13}))
def test_a_deep_stack_that_returns_while_it_is_read_gets_no_false_caller(minor):
    samples = samples_of(find_python(minor), TARGET, "returns")
    for name in ("recurse", "compress"):
        assert only_path(samples, name) == ("target.py", "returns", name)


@pytest.mark.parametrize("minor", sorted({9, THIS_MINOR, 13, 14}))
def test_threads_and_forked_children_have_their_own_stacks(minor):
    samples = samples_of(find_python(minor), TARGET, "threads")
    assert only_path(samples, "in_thread")[0].endswith("_bootstrap")
    assert only_path(samples, "in_child") == ("target.py", "threads", "in_child")
    files = {(frame.module, frame.is_library) for sample in samples for frame in sample.frames}
    assert {("threading.py", True), ("target.py", False)} <= files


def test_a_version_that_is_not_known_gets_a_notice_and_native_names(monkeypatch):
    monkeypatch.setattr("hpctune.sampling.python.interpreter.layout_of", lambda *_: None)
    with AnnotatedJob(sys.executable, TARGET, "churn") as job:
        assert job.finish() == 0
    assert job.found(SamplingNotice)[0].line.startswith(f"Python 3.{THIS_MINOR} is not known")
    assert any(interpreter_module(sample.frames) for sample in job.found(Sample))


def test_python_frames_come_through_ptrace_too():
    samples = samples_of(sys.executable, TARGET, "churn", kind="ptrace")
    assert only_path(samples, "churn") == ("target.py", "churn")


def test_native_callees_keep_their_entries(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    samples = samples_of(sys.executable, TARGET, "multiply")
    in_numpy = [
        sample.frames
        for sample in samples
        if [frame.name for frame in sample.frames[:2]] == ["target.py", "multiply"]
        and sample.frames[2:]
        and sample.frames[2].module.startswith("_multiarray_umath")
    ]
    assert len(in_numpy) > 10
    assert any(frames[2].kind == "native" and frames[2].entry for frames in in_numpy)


def test_a_name_does_not_outlive_its_code():
    samples = samples_of(sys.executable, TARGET, "churn")
    names = {frame.name for sample in samples for frame in sample.frames if frame.name.startswith("made_")}
    assert len(names) >= 2


@pytest.mark.needs("gcc")
def test_a_program_that_embeds_python_keeps_its_own_frames(tmp_path):
    include, folder, library = sysconfig.get_config_vars("INCLUDEPY", "LIBDIR", "LDLIBRARY")
    if not (Path(include, "Python.h").exists() and Path(folder, library).exists() and ".so" in library):
        pytest.skip("needs this Python's headers and shared library")
    (tmp_path / "host.c").write_text("""
        #include <Python.h>
        __attribute__((noinline)) int run_script(int n, char **words) { return 1 + Py_BytesMain(n, words); }
        int main(int count, char **words) { return run_script(count, words) - 1; }
    """)
    link = [f"{folder}/{library}", f"-Wl,-rpath,{folder}"]
    subprocess.run(["gcc", "-O1", f"-I{include}", "host.c", *link, "-o", "host"], cwd=tmp_path, check=True)
    samples = samples_of("env", f"PYTHONHOME={sys.base_prefix}", tmp_path / "host", TARGET, "churn")
    assert paths_to(samples, "churn").most_common(1)[0][0] == ("main", "run_script", "target.py", "churn")


MAPS_ITSELF_AGAIN = """
import ctypes, sys, time
libraries = {line.split()[-1] for line in open("/proc/self/maps") if "/libpython" in line}
for index, path in enumerate(["/proc/self/exe", *libraries]):
    with open(path, "rb") as file:  # readable and executable, and below all other mappings
        place, size = ctypes.c_void_p(0x200000 + 0x1000 * index), ctypes.c_size_t(4096)
        ctypes.CDLL(None).mmap(place, size, 5, 2, file.fileno(), ctypes.c_long(0x100000))
def solve():
    end_s = time.process_time() + 0.4
    while time.process_time() < end_s:
        sum(range(10_000))
print(flush=True)
input()
solve()
"""


@pytest.mark.parametrize("kind", ["perf", "proc"])
def test_an_interpreter_is_found_whatever_its_name_and_wherever_else_it_is_mapped(kind, tmp_path):
    for python in sys.executable, shutil.copy(sys.executable, tmp_path / "solver"):
        with AnnotatedJob(
            "env", f"PYTHONHOME={sys.base_prefix}", python, "-c", MAPS_ITSELF_AGAIN, kind=kind
        ) as job:
            annotating, job.sampler = job.sampler, None  # so that it is first looked for after that mapping
            job.hear()
            job.sampler = annotating
            job.tell("")
            assert job.finish() == 0
        assert paths_to(job.found(Sample), "solve").total() > 5
