import itertools
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpctune.sampling.progress.advice import suggest_pattern
from hpctune.sampling.progress.lines import LineCounter, parse_number
from hpctune.sampling.progress.log_file import LogFile

STEP = r"step (\d+)"


def work_in(text, pattern=STEP, cuts=()):
    counter, data = LineCounter(pattern), text.encode()
    edges = [0, *sorted(cut % len(data) for cut in cuts), len(data)]
    for start, end in itertools.pairwise(edges):
        counter.feed(data[start:end])
    return counter.work


def lines(numbers, form="step {}\n"):
    return "".join(map(form.format, numbers))


OUTPUTS = {
    "plain": (lines(range(1, 121)), STEP, 120),
    "from zero, on Windows": ("\ufeff" + lines(range(120), "step {}\r\n"), STEP + "$", 120),
    "every tenth, resumed": (lines(range(5010, 5130, 10)), STEP, 120),
    "a bar": (lines(range(1, 121), "\r 5%|██  | {}/120 [00:01]"), r"(\d+)/\d", 120),
    "colours": (lines(range(1, 121), "\x1b[1;32mstep\x1b[0m \x1b[36m{}\x1b[0m\n"), STEP, 120),
    "separators": (lines(range(100, 12_100, 100), "step {:,} done\n"), r"step ([\d,]+) ", 12_000),
    "dots": (lines(range(100, 12_100, 100), "step {:,} done\n").replace(",", "."), r"step (\S+) ", 12_000),
    "epochs": (lines([*range(1, 41)] * 3), STEP, 120),
    "short epochs": (lines([50, 100] * 6), STEP, 600),
    "an evaluation in between": (lines([*range(1, 101), *range(1, 11), *range(101, 111)]), STEP, 120),
    "two evaluations": (lines([*range(1, 101), *[1, 2, 3, 4, 5] * 2, *range(101, 111)]), STEP, 120),
    "a bar redrawn after one": (lines([*range(1, 101), *range(1, 11), *range(100, 111)]), STEP, 120),
    "four ranks": (lines(n for n in range(1, 121) for _ in range(4)), STEP, 120),
    "four ranks, in epochs": (lines(n for n in [*range(1, 41)] * 3 for _ in range(4)), STEP, 120),
    "a rank lags": (lines(n for step in range(1, 121) for n in (step, step // 3 + 1)), STEP, 120),
    "no group": ("warming up\n" + "one more: done, done\nloss 3\n" * 120, "done", 120),
    "no group, a bar": ("\rdone" * 120, "done", 120),
    "a match stays in its line": ("step\n7\n" + lines(range(1, 121)), r"step\s+(\d+)", 120),
}


@pytest.mark.parametrize("name", OUTPUTS)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(cuts=st.lists(st.integers(0, 10_000), max_size=40))
def test_the_count_is_right_wherever_the_output_is_cut(name, cuts):
    text, pattern, work = OUTPUTS[name]
    assert work_in(text, pattern, cuts) == work


def test_a_plain_group_takes_the_thousands_but_not_the_next_column():
    assert work_in(lines(range(100, 12_100, 100), "step {:,}\n")) == 12_000
    assert work_in(lines(range(1, 121), "step {},250,0.5\n")) == 120


def test_a_bar_counts_before_its_line_has_ended():
    assert work_in("\rstep 1\rstep 2\rstep 3") == 3


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("1,234,567", 1234567),
        ("1.234.567", 1234567),
        ("1\u202f234", 1234),
        ("1_234", 1234),
        ("1'234", 1234),
        ("1.234", 1.234),
        ("0,125", 0.125),
        ("1.234,5", 1234.5),
        ("1,234.5", 1234.5),
        ("0.15D+02", 15),
        ("12.", 12),
        ("nan", None),
        ("loss", None),
    ],
)
def test_numbers_as_programs_print_them(text, number):
    assert parse_number(text) == number


def test_a_catastrophic_pattern_is_given_up():
    with pytest.raises(TimeoutError):
        work_in("a" * 60 + "!\n", r"^(a|aa)+$")


def test_a_file_is_followed_through_truncation_rewriting_and_rotation(tmp_path, monkeypatch):
    monkeypatch.setattr("hpctune.sampling.progress.log_file._ROTATION_CHECK_S", -1)
    path = tmp_path / "log"
    path.write_text("of an earlier job\n")
    file = LogFile(str(path))

    def news():
        return file.read(1000)[0].strip()

    with path.open("a", buffering=1) as job:
        job.write("one\n")
        assert (news(), news()) == (b"one", b"")
        job.truncate(0)
        job.write("two\n")
        assert news() == b"two"
        path.write_text("six\n")
        assert news() == b"six"
        path.rename(tmp_path / "log.1")
        path.touch()
        assert news() == b""
        job.write("still the old one\n")
        assert news() == b"still the old one"
    path.write_text("the new one\n")
    assert news() == b"the new one"
    with path.open("a") as job:
        job.write("x" * 5000 + "end")
    assert file.read(10) == (b"xxxxxxxend", True)


def test_a_file_may_come_late_and_a_pipe_is_never_read(tmp_path):
    late = LogFile(str(tmp_path / "late"))
    (tmp_path / "late").write_text("first\n")
    assert late.read(100)[0].strip() == b"first"
    os.mkfifo(tmp_path / "pipe")
    pipe = LogFile(str(tmp_path / "pipe"))
    assert pipe.read(100) == (b"", False) and not pipe.is_open


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ("12:00:{0:02} rank 0 step {0} of 500 loss 0.{0}\n", r"step (\d+)"),
        ("written {0}00 Iteration: {0:4}\n", r"Iteration\W+(\d+)"),
        ("rank 3 is at {0}.5 ms\n", None),
    ],
)
def test_a_pattern_is_suggested_from_the_output(form, pattern):
    output = lines(range(1, 21), form)
    assert suggest_pattern(output) == pattern
    assert pattern is None or work_in(output, pattern) == 20
