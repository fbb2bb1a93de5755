"""Real Python programs side by side, each followed until its loop is found or for as long as that takes."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace

import pytest

from hpctune.sampling.progress.loop_choice import SampleFacts
from hpctune.sampling.progress.loops import LoopProgress, PythonThread, _FollowedLoop
from hpctune.sampling.progress.thread import Counted
from tests.support.annotated import interpreter_of

# The work is a wait for another thread, as with JAX, so that the programs leave the CPUs to each other.
PREAMBLE = """
import queue, random, threading, time
orders, results = queue.SimpleQueue(), queue.SimpleQueue()
def device():
    while True:
        results.put(time.sleep(orders.get()))
def work(seconds=0.033):
    orders.put(seconds)
    results.get()
threading.Thread(target=device, daemon=True).start()
print(flush=True)
"""
STEP_S = 0.033
RIGHT = {
    "at the top level": ("for _ in range(10**6): work()", ("<string>",), "step of the loop in <string>"),
    "epochs with a step number": (
        """
        def train():
            global_step = 0
            for epoch in range(10**6):
                for batch in [0] * 80:
                    work()
                    global_step += 1
        train()
        """,
        ("<string>", "train"),
        "step",
    ),
    "among wrong numbers": (
        """
        def solve():
            iteration = written = looks = 0
            while True:
                for _ in range(3):
                    work(0.011)
                    looks += 1
                iteration, written, drawn = iteration + 1, written + 7, random.randrange(1000)
                clock = int(time.monotonic() * 10)
        solve()
        """,
        ("<string>", "solve"),
        "step of the loop in solve",
    ),
}
WRONG = {
    "a clock": "while True: work(0.007); step = int(time.monotonic() * 10)",
    "a fine clock": "while True: work(); step = int(time.monotonic() % 1e5 * 700)",
    "a random number": "while True: work(); step = random.randrange(1000)",
    "a count of bytes": "n = 0\nwhile True: work(); n += random.randrange(8, 24)",
    "a count of polls": "n = 0\nwhile True: time.sleep(0.013); n += 1",
    "a loop that waits": "for attempt in range(10**6): threading.Event().wait(0.013)",
}


def follow(stack, program, facts):
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(program)]
    job = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(job.send_signal, signal.SIGKILL)
    job.stdout.readline()
    wake_fd = os.eventfd(0)
    stack.callback(os.close, wake_fd)
    follower = LoopProgress(PythonThread(interpreter_of(job.pid), job.pid, job.pid), wake_fd, 1.0)
    follower.facts = facts
    follower.start()
    stack.callback(follower.join)
    stack.callback(follower.stop)
    return follower


def windows_of(programs, awaited, least_s, facts=SampleFacts()):  # noqa: B008
    windows = {name: [] for name in programs}
    with ExitStack() as stack:
        followers = {name: follow(stack, program, facts) for name, program in programs.items()}
        start_s = time.monotonic()
        while time.monotonic() < start_s + least_s or not awaited(windows):
            assert time.monotonic() < start_s + 40, {name: len(found) for name, found in windows.items()}
            time.sleep(0.1)
            for name, follower in followers.items():
                windows[name] += [event for event in follower.take_events() if isinstance(event, Counted)]
    return windows


def test_a_true_counter_is_found_and_a_wrong_one_never_is():
    programs = {name: program for name, (program, _, _) in RIGHT.items()} | WRONG
    windows = windows_of(programs, lambda found: all(len(found[name]) >= 10 for name in RIGHT), least_s=5)
    assert [name for name in WRONG if windows[name]] == []
    for name, (_, region, unit) in RIGHT.items():
        assert {(window.region, window.unit) for window in windows[name]} == {(region, unit)}
        paces_s = sorted((end_s - start_s) / work for _, _, (start_s, end_s, work) in windows[name])
        assert 0.95 * STEP_S < paces_s[len(paces_s) // 2] < 2 * STEP_S


def test_a_variable_that_an_evaluation_borrowed_does_not_count_its_leap_back():
    followed = _FollowedLoop(SimpleNamespace(step_s=0.03), total=None)
    values = [97, 100, 2, 5, 8, 101, 104]
    new_runs = [value for last, value in pairwise(values) if followed.begins_new_run(last, value, 0.1)]
    assert new_runs == [2, 101]
    assert not followed.begins_new_run(98, 101, 0.1)  # A later epoch passes the same number at its own pace.


@pytest.mark.long
def test_a_long_evaluation_is_a_region_of_its_own_and_a_spin_is_no_work():
    programs = {
        "evaluation": """
            def evaluate():
                for batch in [0] * 150:
                    work(0.015)
            for index in range(10**6):
                work()
                if index % 70 == 69:
                    evaluate()
        """,
        "spin": "for _ in range(10**12): results.empty()",
    }

    def has_returned(found):
        names = [window.region[-1] for window in found["evaluation"]]
        return "evaluate" in names and names[-1] == "<string>"

    assert not windows_of(programs, has_returned, least_s=6)["spin"]
