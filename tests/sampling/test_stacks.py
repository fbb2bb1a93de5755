"""Both samplers give the exact frames of real programs."""

import os
import re
import shutil
import subprocess

import pytest

from hpctune.sampling.sampler import Exec, Sample
from hpctune.sampling.unwind import MAX_DEPTH
from tests.support.sampled import (
    BURN_S,
    SampledJob,
    build,
    names,
    samples_of,
    steady_samples,
    time_in,
    usual_sample,
)

pytestmark = pytest.mark.needs("gcc")
both_samplers = pytest.mark.parametrize("kind", ["perf", "ptrace"])
SPIN = ["main", "outer", "hot_a"]


def whole_stack(samples, start="main"):
    sample = usual_sample(samples)
    assert sample.complete
    return names(sample.frames, start)


def listed_symbols(program):
    rows = (line.split() for line in subprocess.check_output(["nm", program], text=True).splitlines())
    return {row[2]: int(row[0], 16) for row in rows if len(row) == 3}


@both_samplers
def test_frames_addresses_and_time_of_an_optimised_program(kind):
    program = build("spin.c", "-no-pie")
    samples, symbols = samples_of(kind, [program]), listed_symbols(program)

    frames = usual_sample(samples).frames
    main, outer, hot = frames[-3:]
    assert whole_stack(samples) == SPIN
    assert (frames[0].name, frames[0].return_address) == ("_start", 0)
    assert [(frame.module, frame.entry) for frame in (main, outer, hot)] == [
        ("spin", symbols[name]) for name in SPIN
    ]
    assert 0 < hot.return_address - outer.entry < 32
    assert 0.4 < time_in(samples, "hot_a") / BURN_S[kind] < 2
    same = [sample.frames for sample in samples if sample.frames == frames]
    assert len(set(map(id, same))) < len(same) / 2
    assert samples == sorted(samples, key=lambda sample: sample.time_s)


@pytest.mark.parametrize(
    "flags",
    [
        ["-static"],
        ["-Wl,--build-id=none"],
        ["-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "-fno-omit-frame-pointer"],
    ],
    ids=["static", "no build id", "only frame pointers"],
)
def test_ways_of_building(flags):
    assert names(usual_sample(samples_of("perf", [build("spin.c", *flags)])).frames) == SPIN


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["recursion", "200"], ["main", *["recurse"] * 200, "leaf"]),
        (["huge"], ["main", "huge_frame", "leaf"]),
        (["realigned"], ["main", "realigned", "leaf"]),
        (["noreturn"], ["main", "ends_in_a_call", "never_returns", "leaf"]),
        (["assembly"], ["main", "calls_assembly", "hand_written"]),
    ],
    ids=["recursion", "huge frame", "realigned frame", "call as last instruction", "hand-written assembly"],
)
def test_awkward_frames(arguments, expected):
    assert whole_stack(steady_samples("perf", [build("shapes.c"), *arguments])) == expected


def test_callers_read_too_late_are_not_taken_for_the_right_ones_and_the_copy_grows():
    def large():
        return [sample for sample in job.found(Sample) if "large_frame" in names(sample.frames)]

    with SampledJob("perf", [build("shapes.c"), "alternating"]) as job:
        job.until(lambda: len(found := large()) > 40 and all(sample.complete for sample in found[-30:]))

    assert {tuple(names(sample.frames)) for sample in large()} <= {
        ("large_frame",),
        ("left", "large_frame"),  # aarch64 keeps the return address at the near end of a frame
        ("main", "left", "large_frame"),
    }


def test_a_stack_too_deep_keeps_its_inner_frames_and_says_so():
    sample = usual_sample(samples_of("perf", [build("shapes.c"), "recursion", "50000"], rate_hz=50))

    assert not sample.complete
    assert names(sample.frames) == ["recurse"] * (MAX_DEPTH - 1) + ["leaf"]


@pytest.mark.parametrize("shape", ["signal", "signal-stack"])
def test_a_signal_handler_is_under_the_function_that_it_interrupted(shape):
    stack = whole_stack(steady_samples("perf", [build("shapes.c"), shape]))

    assert (stack[:2], stack[-2:]) == (["main", "interrupted"], ["handler", "leaf"])


def test_the_vdso_is_unwound_and_a_plt_stub_counts_as_its_caller():
    samples = samples_of("perf", [build("shapes.c"), "vdso"])

    in_vdso = [sample for sample in samples if sample.frames and sample.frames[-1].module == "[vdso]"]
    assert whole_stack(in_vdso)[:3] == ["main", "reads_clock", "clock_gettime"]
    own = {frame.name for sample in samples for frame in sample.frames if frame.module == "shapes"}
    assert own <= {"_start", "main", "reads_clock", "cpu_s"}


@pytest.mark.needs("g++")
def test_cpp_names():
    assert whole_stack(samples_of("perf", [build("names.cpp")])) == [
        "main",
        "physics::Solver::Solver",
        "physics::apply<physics::Stencil<double, 4> >",
        "physics::Stencil<double, 4>::operator()",
    ]


@pytest.mark.needs("gfortran")
@both_samplers
def test_fortran_names_beyond_a_huge_frame(kind):
    program = build("names.f90", "-frecursive", "-fno-inline", "-fno-optimize-sibling-calls")

    assert whole_stack(steady_samples(kind, [program]))[-3:] == ["MAIN__", "driver", "heat::relax"]


def test_stripped_code_is_named_by_its_offset_and_never_after_a_neighbour(tmp_path):
    program = build("spin.c", "-rdynamic", "-no-pie", "-Wl,--build-id=0x0123456789abcdef")
    subprocess.run(["strip", program, "-o", tmp_path / "spin"], check=True)

    sample, entry = usual_sample(samples_of("perf", [tmp_path / "spin"])), listed_symbols(program)["hot_a"]

    assert names(sample.frames) == ["main", "outer", f"spin@01234567+{entry:#x}"]
    assert sample.frames[-1].entry == entry


@pytest.mark.parametrize("flags", [[], ["-Wl,--build-id=none"]], ids=["by build id", "by checksum"])
def test_a_separate_debug_file_gives_names_only_to_its_own_build(flags, tmp_path):
    program, debug = tmp_path / "spin", tmp_path / ".debug" / "spin.debug"
    debug.parent.mkdir()
    subprocess.run(["objcopy", "--only-keep-debug", build("spin.c", *flags), debug], check=True)
    subprocess.run(
        ["objcopy", "-S", f"--add-gnu-debuglink={debug}", build("spin.c", *flags), program], check=True
    )
    assert whole_stack(samples_of("perf", [program])) == SPIN

    subprocess.run(["objcopy", "--only-keep-debug", build("spin.c", "-O1", *flags), debug], check=True)
    assert re.fullmatch(r"spin@\w{8}\+0x\w+", whole_stack(samples_of("perf", [program]))[-1])


@both_samplers
@pytest.mark.parametrize("script", ["exec {}", "{}; echo done", "exec env A=1 nice {}"])
def test_launcher_scripts(kind, script):
    with SampledJob(kind, ["sh", "-c", script.format(build("spin.c"))]) as job:
        assert job.finish() == 0

    samples = job.found(Sample)
    assert whole_stack(samples) == SPIN
    assert time_in(samples, "hot_a") > 0.6 * sum(sample.weight_s for sample in samples)
    assert job.pid in {event.pid for event in job.found(Exec)}


def test_the_program_is_found_after_a_storm_of_short_commands():
    script = f"for i in $(seq 60); do /bin/true; done; {build('spin.c')}; echo done"

    assert time_in(samples_of("perf", ["sh", "-c", script], env={"BURN_S": "0.9"}), "hot_a") > 0.2


def test_an_exec_to_the_same_addresses_reuses_no_names():
    first, second = (build("spin.c", "-no-pie", f"-DHOT={name}") for name in ("hot_a", "hot_b"))

    samples = samples_of("perf", [first], env={"THEN": str(second)})

    assert min(time_in(samples, "hot_a"), time_in(samples, "hot_b")) > BURN_S["perf"] / 2


@both_samplers
@pytest.mark.parametrize("change", ["deleted", "rebuilt"])
def test_a_program_that_is_changed_on_disk_keeps_its_names(kind, change, tmp_path):
    program = shutil.copy(build("spin.c"), tmp_path)
    other = shutil.copy(build("spin.c", "-DHOT=hot_b"), tmp_path / "other")
    with SampledJob(kind, [program, "wait"]) as job:
        job.hear()
        os.unlink(program) if change == "deleted" else os.replace(other, program)
        assert job.finish() == 0

    assert whole_stack(job.found(Sample)) == SPIN
    assert usual_sample(job.found(Sample)).frames[-1].module == "spin"


def test_a_deleted_library_is_read_from_memory_where_no_path_leads_to_it(tmp_path, monkeypatch):
    def open_without_privilege(path, *arguments, real_open=os.open, **named):
        return real_open("/missing" if "map_files" in str(path) else path, *arguments, **named)

    library = shutil.copy(build("spin.c", "-shared", "-fPIC", "-DHOT=hot_a"), tmp_path / "libspin.so")
    with SampledJob("perf", [build("shapes.c"), "plugin-after-a-line", library]) as job:
        monkeypatch.setattr(os, "open", open_without_privilege)
        job.hear()
        os.unlink(library)
        assert job.finish() == 0

    *outer, hot = whole_stack(job.found(Sample))
    assert outer == ["main", "plugin", "outer"]
    assert hot.startswith("libspin.so@")  # a static function's name is not loaded


@pytest.mark.needs("root", "unshare", "mount")
@both_samplers
def test_a_program_in_a_mount_namespace_is_not_mistaken_for_the_hosts_file(kind, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("mount namespaces are forbidden here")
    shutil.copy(build("spin.c", "-shared", "-fPIC", "-DHOT=hot_b"), tmp_path / "libspin.so")
    inside = build("spin.c", "-shared", "-fPIC", "-DHOT=hot_a")
    script = f"mount -t tmpfs none {tmp_path} && cp {inside} {tmp_path}/libspin.so && "
    script += f"exec {build('shapes.c')} plugins {tmp_path}/libspin.so"

    assert whole_stack(samples_of(kind, ["unshare", "--mount", "sh", "-c", script]))[-2:] == [
        "outer",
        "hot_a",
    ]
