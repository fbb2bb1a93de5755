"""The follower of printed lines against made-up jobs, on a made-up clock."""

import os

import pytest

from hpctune.sampling.progress import log_file, printed, thread
from hpctune.sampling.progress.printed import PrintedProgress
from hpctune.sampling.progress.thread import Counted, Moved
from hpctune.sampling.sampler import SamplingNotice

START_S = 100.0


class Job:
    """Stands for the `time` module. Sleeping lets the job make those of its writes that are due."""

    def __init__(self, path, writes):
        self.now_s, self._path, self._writes = START_S, path, list(writes)[::-1]

    def monotonic(self):
        return self.now_s

    def thread_time(self):
        return 0.0

    def sleep(self, seconds):
        """False once the job has ended."""
        self.now_s += max(seconds, 0.0) + 1e-4
        due = []
        while self._writes and START_S + self._writes[-1][0] <= self.now_s:
            due.append(self._writes.pop()[1])
        if due:
            with self._path.open("a") as file:
                file.write("".join(due))
        return bool(self._writes)


@pytest.fixture
def follow(tmp_path, monkeypatch, request):
    def follow(writes, pattern=r"step (\d+)"):
        (tmp_path / "out").write_text("")
        job = Job(tmp_path / "out", writes)
        for module in thread, log_file, printed:
            monkeypatch.setattr(module, "time", job)
        wake_fd = os.eventfd(0)
        progress = PrintedProgress(pattern, str(tmp_path / "out"), 0, 0, wake_fd, 1.0)
        monkeypatch.setattr(progress, "_sleep", job.sleep)
        progress.run()
        os.close(wake_fd)
        request.addfinalizer(progress.file.close)
        return progress, progress.take_events()

    return follow


def steps(count, step_s, form="step {}\n"):
    return [(step * step_s, form.format(step)) for step in range(1, count + 1)]


def buffered(writes, size):
    """As C's library does it: whole blocks, cut anywhere."""
    held = ""
    for time_s, text in writes:
        held += text
        if len(held) >= size:
            yield time_s, held[:size]
            held = held[size:]


def flushed_every(writes, period_s):
    return [((time_s // period_s + 1) * period_s, text) for time_s, text in writes]


def in_pieces(writes):
    """As srun passes a block on."""
    return [
        (time_s + at / 200_000, text[at : at + 500])
        for time_s, text in writes
        for at in range(0, len(text), 500)
    ]


STEP_S = 0.02
OUTPUTS = {
    "line by line": steps(1000, STEP_S),
    "a bar": steps(1000, STEP_S, "\rstep {}"),
    "every 50th step": steps(1500, STEP_S)[49::50],
    "in blocks": list(buffered(steps(2000, STEP_S), 1024)),
    "in blocks, through a launcher": in_pieces(buffered(steps(3000, STEP_S), 2048)),
    "flushed by a timer": flushed_every(steps(1500, STEP_S), 0.33),
    "rare lines, flushed by a timer": flushed_every(steps(5000, STEP_S)[9::10], 0.47),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_each_window_has_the_true_pace_however_the_lines_arrive(follow, name):
    _, events = follow(OUTPUTS[name])
    stretches = [event.stretch for event in events if isinstance(event, Counted)]
    assert sum(end_s - start_s for start_s, end_s, _ in stretches) > 0.7 * OUTPUTS[name][-1][0]
    paces_s = [(end_s - start_s) / work for start_s, end_s, work in stretches]
    assert paces_s == pytest.approx([STEP_S] * len(paces_s), rel=0.06)


def test_a_long_silence_is_left_out_of_the_region(follow):
    later = [(time_s + 60, text) for time_s, text in steps(200, STEP_S)[100:]]
    progress, events = follow(steps(100, STEP_S) + later)
    assert [bool(event.region) for event in events if isinstance(event, Moved)] == [True, False, True, False]
    assert (
        max(end_s - start_s for *_, (start_s, end_s, _) in (e for e in events if isinstance(e, Counted))) < 1
    )
    assert progress.totals == {"step": 200}


@pytest.mark.parametrize(
    ("pattern", "advice"), [("epoch", "no line of"), (r"(\w+) \d+", "its group took 'step'")]
)
def test_a_pattern_that_counts_nothing_is_explained(follow, pattern, advice):
    progress, events = follow(steps(100, STEP_S), pattern)
    assert not events and advice in progress.why_nothing()


def test_a_flood_is_passed_over_if_its_lines_hold_totals(follow):
    flood = [(time_s, "x" * 1_100_000 + "\n" + text) for time_s, text in steps(6, 1.0)]
    progress, _ = follow(flood)
    assert progress.totals == {"step": 6}


def test_a_flood_whose_lines_must_all_be_counted_is_given_up(follow):
    _, events = follow([(time_s, "x" * 1_100_000 + "\n" + text) for time_s, text in steps(6, 1.0)], "step")
    (notice,) = events
    assert isinstance(notice, SamplingNotice) and "prints too much" in notice.line


def test_ranks_that_print_together_are_no_burst(follow):
    progress, events = follow([write for write in steps(30, 1.5) for _ in range(4)])
    assert not progress.is_delayed and sum(isinstance(event, Counted) for event in events) > 24
    assert follow(list(buffered(steps(2000, STEP_S), 2048)))[0].is_delayed
