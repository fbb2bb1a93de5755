"""Real programs against a runtime that queues work and spins. They run side by side: only counts matter."""

import subprocess
import sys

import pytest

from hpctune.regions.stacks import WAIT, simplify
from hpctune.sampling.sampler import Frame
from tests.support.gpus import SOURCES, build_program
from tests.support.jobs import as_json, records, run, shares, wrap

STEPS = 100


@pytest.mark.needs("gcc")
def test_the_whole_loop_is_the_region_and_its_steps_are_the_work(tmp_path):
    program, library = build_program(tmp_path)
    lines = {
        "call of step": (program, STEPS, "steps"),
        "step of the loop in train_memory_bound": (sys.executable, SOURCES / "train.py", library, STEPS),
    }
    jobs = [
        subprocess.Popen([*wrap(tmp_path / unit, "--policy", "monitor"), *map(str, line)])
        for unit, line in lines.items()
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    for unit in lines:
        (region,) = [region for region in records(tmp_path / unit)[0].regions if region.windows]
        assert (region.path[-1], region.work_unit) == ("train_memory_bound", unit)
        assert 5 <= region.work <= STEPS and shares(tmp_path / unit)[WAIT] > 0.6


@pytest.mark.long
@pytest.mark.needs("gcc")
@pytest.mark.parametrize(("style", "units"), [("flat", {"call of cudaDeviceSynchronize"}), ("polls", {None})])
def test_syncs_count_and_polls_never_do(tmp_path, style, units):
    run(*wrap(tmp_path / "r", "--policy", "monitor"), build_program(tmp_path)[0], STEPS, style, check=True)
    found = {region["work_unit"] for region in as_json("report", tmp_path / "r")["regions"]}
    assert found and found <= units | {"call of queue_layers", "call of cudaLaunchKernel"}


@pytest.mark.parametrize(
    ("name", "module", "kind"),
    [
        ("cudaStreamSynchronize_ptsz", "libcudart.so.12", "sync"),
        ("cudaMemcpyAsync", "libtorch_cuda.so", "sync"),
        ("__cudaLaunchKernel", "app", "launch"),
        ("hipEventQuery", "libamdhip64.so.6", "poll"),
        ("libcuda.so.1+0x2f00", "libcuda.so.1", "other"),
        ("ncclAllReduce", "libnccl.so.2", "other"),
    ],
)
def test_a_runtime_folds_into_one_wait(name, module, kind):
    stack = simplify((Frame("main", "app"), Frame(name, module), Frame("clock_gettime", "libc.so.6")), True)
    assert stack.gpu == kind
    assert [frame.name for frame in stack.frames] == ["main", *[name] * (kind in ("sync", "launch")), WAIT]


@pytest.mark.long
@pytest.mark.needs("gcc")
def test_a_python_loop_is_counted_where_no_probe_could_and_its_polls_are_not(tmp_path):
    line = sys.executable, SOURCES / "spin.py", build_program(tmp_path)[1], STEPS
    run(*wrap(tmp_path / "r", "--policy", "monitor"), *line, check=True)
    (record,) = records(tmp_path / "r")
    (region,) = [region for region in record.regions if region.windows]
    assert (region.path, region.work_unit) == (("spin.py",), "step of the loop in spin.py")
    assert STEPS / 2 < region.work <= STEPS
    assert record.work_totals[region.work_unit] == pytest.approx(STEPS, abs=5)
