import os
import shutil
import subprocess
import sys
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpctune.marks
from hpctune.sampling.annotating import AnnotatingSampler
from hpctune.sampling.marks import BLOCK_BYTES, MAX_VALUES, Mark, Marks, parse_block
from hpctune.sampling.sampler import Exec, Frame, Hit, Probe, Sample
from tests.support.annotated import AnnotatedJob
from tests.support.jobs import INCLUDE

SOURCES = Path(__file__).with_name("marked")
VERSION_1 = (Path(__file__).parents[1] / "formats" / "marks-v1.bin").read_bytes()
STRICT = ["-O2", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread", f"-I{INCLUDE}"]
BUILDS = {
    "c": ["gcc", "-std=c99", *STRICT, SOURCES / "steps.c"],
    "c++": ["g++", "-std=c++20", "-xc++", *STRICT, SOURCES / "steps.c"],
    "fortran": ["gfortran", "-fopenmp", "-fcheck=all", INCLUDE / "hpctune.f90", SOURCES / "steps.f90"],
}


def build(language, folder, *flags):
    if language == "python":
        for source in (hpctune.marks.__file__, SOURCES / "steps.py"):
            shutil.copy(source, folder)
        return [
            sys.executable,
            "-I",
            "-S",
            "-c",
            f"import sys; sys.path.append({str(folder)!r}); import steps",
        ]
    subprocess.run([*BUILDS[language], *flags, "-o", "steps"], cwd=folder, check=True)
    return [folder / "steps"]


def watch_until_done(command):
    """The stacks of the main thread, and the progress at the end."""
    with AnnotatedJob(*command, "stay") as job:
        assert job.hear() == "done"
        stacks = [sample.frames for sample in job.found(Sample) if sample.tid == job.pid]
        return stacks, job.sampler.progress(job.pid)


def commonest(stacks, keep):
    return {
        path
        for path, _ in Counter(" ".join(f.name for f in stack if keep(f)) for stack in stacks).most_common(4)
    }


@pytest.mark.parametrize(
    "language",
    [
        pytest.param("c", marks=pytest.mark.needs("gcc")),
        pytest.param("c++", marks=pytest.mark.needs("g++")),
        pytest.param("fortran", marks=pytest.mark.needs("gfortran")),
        "python",
    ],
)
def test_marks_land_under_the_function_that_made_them(language, tmp_path):
    command, began_s = build(language, tmp_path), time.monotonic()
    stacks, progress = watch_until_done(command)
    assert commonest(stacks, lambda frame: frame.kind == "mark" or frame.name in ("drive", "work")) == {
        "case=a drive solve grid=coarse work",
        "case=a drive solve grid=fine work",
        "case=a drive work",
        "drive work",
    }
    assert progress.total == 2.5
    assert began_s + 0.25 < progress.time_s < time.monotonic() - 0.2


@pytest.mark.needs("gcc")
def test_marks_survive_stripping_and_static_linking(tmp_path):
    stacks, progress = watch_until_done(build("c", tmp_path, "-s", "-static"))
    paths = commonest(stacks, lambda frame: frame.kind == "mark")
    assert paths == {"case=a solve grid=coarse", "case=a solve grid=fine", "case=a", ""}
    assert progress.total == 2.5


@pytest.mark.needs("gcc")
def test_marks_can_be_compiled_out(tmp_path):
    (program,) = build("c", tmp_path, "-DHPCTUNE_NO_MARKS")
    assert b"hpctune" not in program.read_bytes()


@pytest.mark.needs("gcc")
def test_the_files_of_a_program_share_their_marks(tmp_path):
    (tmp_path / "a.c").write_text('#include "hpctune.h"\nvoid enter(void) { hpctune_begin(0); }\n')
    main = "void enter(void); int main(void) { enter(); return (int)hpctune_v1_block_->depth; }"
    (tmp_path / "b.c").write_text(f'#include "hpctune.h"\n{main}\n')
    subprocess.run(["gcc", *STRICT, "a.c", "b.c"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 1


def test_the_module_tells_where_the_header_is():
    folder = subprocess.check_output([sys.executable, "-m", "hpctune.marks"], text=True).strip()
    assert sorted(os.listdir(folder)) == ["hpctune.f90", "hpctune.h"]


def test_a_parameter_with_endless_values_makes_few_nodes():
    names = set()
    with hpctune.marks.region("loop"):
        marks = Marks(os.getpid(), 0)
        marks.search(0)
        for step in range(100):
            hpctune.marks.parameter("step", step)
            names.add(marks.splice((Frame("main"),), [0], 1)[-1].name)
    assert names == {*(f"step={step}" for step in range(MAX_VALUES)), "step=(other)"}


def test_parameters_with_endless_names_take_no_memory_from_the_program():
    with hpctune.marks.region("loop"):
        hpctune.marks.parameter("first", "maps the block")
        tracemalloc.start()
        for step in range(1000):
            hpctune.marks.parameter(f"step {step}", "on")
        kept_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert kept_bytes < 20_000


def test_a_block_of_version_1_stays_readable():
    block = parse_block(VERSION_1)
    assert block.marks == (Mark("solve", None, 0x401000), Mark("größe", "fine", 0x402000))
    assert block.progress == (2.5, 1000.25)


@pytest.mark.parametrize("offset", [0, 8], ids=["newer version", "being changed"])
def test_a_block_that_cannot_be_trusted_is_not_read(offset):
    data = bytearray(VERSION_1)
    data[offset] += 1
    assert parse_block(data) is None


@given(st.integers(0, 300), st.binary(max_size=40))
def test_a_block_that_the_program_overwrote_does_no_harm(offset, garbage):
    block = parse_block((VERSION_1[:offset] + garbage + VERSION_1[offset + len(garbage) :])[:BLOCK_BYTES])
    assert block is None or (len(block.marks) <= 16 and all(mark.name for mark in block.marks))


class Replay:
    """A sampler that gives the events it is told to."""

    modules = None

    def __init__(self, events):
        self.events, self.wakes_on_samples = events, False

    def wait(self, timeout_s, wake_fds):
        return list(self.events)

    def arm(self, pid, tid, probes):
        pass

    def wake_on_samples(self, enabled):
        self.wakes_on_samples = enabled


STACK = (Frame("_start", "app"), Frame("start", "libc.so.6"), Frame("main", "app"), Frame("work", "app"))


def test_a_native_program_without_marks_passes_through_untouched():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        replay = Replay([Sample(time.monotonic(), process.pid, process.pid, 0.01, STACK)])
        sampler = AnnotatingSampler(replay)
        assert sampler.wait(0, [])[0] is replay.events[0]
        assert sampler.progress(process.pid) is None
    assert not replay.wakes_on_samples


def test_hits_get_marks_too_but_not_the_samples_of_an_earlier_program():
    pid, now_s = os.getpid(), time.monotonic()
    replay = Replay(
        [Sample(now_s - 2, pid, pid, 0.01, STACK), Exec(now_s - 1, pid), Hit(now_s, pid, 8, STACK)]
    )
    sampler = AnnotatingSampler(replay)
    sampler.arm(pid, pid, [Probe(8, 1, urgent=True)])
    with hpctune.marks.region("solve"):
        sample, _, hit = sampler.wait(0, [])
    assert sample.frames == STACK
    assert [frame.name for frame in hit.frames[2:]] == ["main", "solve", "work"]
    assert replay.wakes_on_samples


def test_reading_marks_promptly_wakes_the_caller_only_as_it_asked():
    pid = os.getpid()
    replay = Replay([Sample(time.monotonic(), pid, pid, 0.01, STACK)])
    sampler = AnnotatingSampler(replay)
    with hpctune.marks.region("solve"):
        sampler.wait(0, [])
        began_s = time.monotonic()
        sampler.wait(0.02, [])
        assert time.monotonic() - began_s >= 0.02

        assert len(sampler.wait(5, [], lambda sample: sample.frames[-2].name == "solve")) == 1

        sampler.arm(pid, pid, [Probe(8, 1, urgent=True)])
        replay.events.append(Hit(began_s, pid, 8, STACK))
        assert len(sampler.wait(5, [])) == 2
