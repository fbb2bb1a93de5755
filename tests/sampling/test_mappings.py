"""Names stay right where a file, or a process's mappings, are not what a first look showed."""

import shutil
import subprocess

import pytest

from hpctune.sampling.identity import script_of
from hpctune.sampling.sampler import Sample
from tests.support.sampled import SampledJob, build, names, samples_of, time_in, usual_sample

pytestmark = pytest.mark.needs("gcc")
both_samplers = pytest.mark.parametrize("kind", ["perf", "ptrace"])
SPIN = ["main", "outer", "hot_a"]


def test_programs_with_one_build_id_keep_their_own_names():
    for hot, flags in ("hot_a", []), ("hot_b", ["-O1", "-static"]), ("hot_c", []):
        program = build("spin.c", f"-DHOT={hot}", "-Wl,--build-id=0x0123456789abcdef", *flags)
        samples = samples_of("perf", [program])
        assert names(usual_sample(samples).frames) == ["main", "outer", hot]


@pytest.mark.parametrize("form", ["zlib", "zlib-gnu", "zstd"])
def test_callers_are_found_in_a_compressed_debug_frame(form, tmp_path):
    program = build("spin.c", "-g", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables")
    packing = ["objcopy", f"--compress-debug-sections={form}", program, tmp_path / "spin"]
    if subprocess.run(packing, check=False).returncode:
        pytest.skip(f"objcopy has no {form}")
    assert names(usual_sample(samples_of("perf", [tmp_path / "spin"])).frames) == SPIN


@both_samplers
def test_a_worker_is_named_after_the_main_thread_has_ended(kind):
    with SampledJob(kind, [build("threads.c", "-pthread"), "orphan", "1"]) as job:
        job.until(lambda: len(job.found(Sample)) > 15)
    sample = usual_sample(job.found(Sample))
    assert (names(sample.frames, "worker")[:2], sample.complete) == (["worker", "kernel"], True)


@both_samplers
def test_a_library_that_is_rewritten_in_place_and_loaded_again_has_its_new_names(kind, tmp_path):
    """As the just-in-time compilers of finite-element codes do. Inode and address stay the same."""
    first, second = (build("spin.c", "-shared", "-fPIC", f"-DHOT={name}") for name in ("hot_a", "hot_b"))
    library = shutil.copy(first, tmp_path / "libspin.so")
    with SampledJob(kind, [build("shapes.c"), "plugin-for-each-line", library]) as job:
        job.ask("")
        assert time_in(job.found(Sample), "hot_a") > 0
        library.write_bytes(second.read_bytes())
        job.until(lambda: job.ask("") and time_in(job.found(Sample), "hot_b") > 0.1)


@pytest.mark.parametrize("shape", ["patched", "moved"])
def test_code_whose_pages_are_patched_or_moved_to_anonymous_memory_keeps_its_names(shape):
    with SampledJob("perf", [build("remapped.c"), shape], {"BURN_S": "100"}) as job:
        job.hear()
        job.events.clear()
        job.until(lambda: len(job.found(Sample)) > 20)
    assert names(usual_sample(job.found(Sample)).frames) == SPIN


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("python3.11 -u -X dev train.py --fast", "train.py"),
        ("python -m mpi4py solver.py", "solver.py"),
        ("python3 -um pkg.main a", "-m pkg.main"),
        ("julia -t 4 run.jl", "run.jl"),
        ("julia --project=. --threads auto -J fast.so run.jl 7", "run.jl"),
        ("lmp -in in.melt", ""),
    ],
)
def test_an_interpreter_is_told_apart_by_what_it_runs(line, script):
    program, *arguments = line.split()
    assert script_of(program, arguments) == script


@both_samplers
def test_a_library_that_takes_the_place_of_another_gets_none_of_its_time(kind):
    libraries = [build("spin.c", "-shared", "-fPIC", f"-DHOT={name}") for name in ("hot_a", "hot_b")]
    samples = samples_of(kind, [build("shapes.c"), "plugins", *libraries], env={"BURN_S": "0.3"})
    assert time_in(samples, "hot_b") == pytest.approx(time_in(samples, "hot_a"), rel=0.5)
