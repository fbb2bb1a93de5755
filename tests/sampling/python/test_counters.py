import subprocess
from pathlib import Path

import pytest

from hpctune.sampling.python.counters import CounterReader
from tests.sampling.python.test_frames import find_python
from tests.support.annotated import interpreter_of

TARGET = Path(__file__).with_name("counting.py")
KINDS = [
    "range",
    "list",
    "tuple",
    "dict",
    "set",
    "enumerate",
    "zip",
    "map",
    "islice",
    "generator",
    "bar",
    "loader",
]


def go_on(job, steps):
    print(steps, file=job.stdin, flush=True)
    assert job.stdout.readline() == "\n"


def rises(job, interpreter, steps):
    """By how much each number rises, by its function and name. Both ways of reading must agree."""
    reader = CounterReader(interpreter.objects)
    frames = [each for each in interpreter.running_frames(job.pid) if each.frame.name != "pause"]
    before = {(frame, counter): value for frame in frames for counter, value in reader.values_in(frame)}
    assert {key: reader.read(*key) for key in before if key[1].variable} == {
        key: value for key, value in before.items() if key[1].variable
    }
    go_on(job, steps)
    return {
        (frame.frame.name, ".".join(filter(None, counter[1:]))): value - before[frame, counter]
        for frame, counter in before
        if (value := reader.read(frame, counter)) is not None and value > before[frame, counter]
    }


@pytest.mark.parametrize("minor", range(9, 16))
def test_each_kind_of_loop_is_counted_exactly(minor):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([find_python(minor), TARGET], **pipes) as job:
        job.stdout.readline()
        interpreter = interpreter_of(job.pid)
        for kind in KINDS:
            go_on(job, 2)
            found = rises(job, interpreter, 300)
            assert (kind, found.get(("iterate", "")), found["iterate", "count"]) == (kind, 300, 300)
            go_on(job, 1)
        names = "local", "shared", "solver.iteration", "opened.iteration", "bar.n"
        expected = {("variables", name): 300 for name in names} | {("counting.py", "global_step"): 300}
        assert rises(job, interpreter, 300) == expected
