import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hpctune.sampling.sampler import CounterReading, Exec
from tests.regions.scripted import PID, START_S, Script, frame


def seconds_per_work(windows):
    return sum(w.end_s - w.start_s for w in windows) / sum(w.work for w in windows)


def test_a_region_that_returns_is_measured_by_the_visit():
    script = Script()
    for _ in range(40):
        script.run("a", 0.2)
        script.run("b", 0.3)
    assert script.regions == {("a",), ("b",)}
    for name, visit_s in ("a", 0.2), ("b", 0.3):
        assert len(script.windows[name]) > 25
        assert {window.unit for window in script.windows[name]} == {"visit"}
        assert [w.end_s - w.start_s for w in script.windows[name]] == pytest.approx(
            [visit_s] * len(script.windows[name])
        )


@pytest.mark.parametrize(("gap_s", "waits"), [(0.001, True), (0.05, False)])
def test_a_return_waits_for_the_next_entry_only_where_that_came_at_once_before(gap_s, waits):
    script = Script()
    for name in "ab" * 20:
        script.work(gap_s)
        script.run(name, 0.2)
    tracker = script.rank.tracker

    assert (tracker.next_entry_wait_s(script.now_s) > 0) == waits
    assert tracker.next_entry_wait_s(script.now_s + 0.01) == 0
    with script.call("a"):
        assert tracker.next_entry_wait_s(script.now_s) == 0


def test_a_region_that_never_returns_is_measured_by_a_callee_and_its_rebuilds_are_counted():
    script = Script()
    with script.call("run"):
        for step in range(1200):
            if step % 20 == 0:
                script.run("neighbours", 0.06)
            script.run("forces", 0.017)
            script.run("MPI_Wait", 0.001)
    assert script.regions == {("run",)}
    windows = [window for window in script.windows["run"] if window.start_s > START_S + 5]
    assert {(window.unit, window.work) for window in windows} == {("call of forces", 6)}
    assert [w.end_s - w.start_s for w in windows] == pytest.approx(
        [0.108 + 0.06 * w.extra_calls for w in windows]
    )
    assert len(windows) > 150


def beside(address):
    return address ^ 16


@pytest.mark.parametrize(
    ("cycle", "loops"),
    [
        ("ab", {"a": beside(frame("a").entry), "b": beside(frame("b").entry)}),
        ("ab", {"a": beside(frame("b").entry)}),
        ("ab", {"a": beside(frame("a", "main").return_address)}),
        ("a", {"a": beside(frame("a").entry)}),
    ],
    ids=["own entry", "next entry", "return address", "follows itself"],
)
@pytest.mark.parametrize("pause_s", [0, 0.0002, 0.03])
def test_no_probe_stays_beside_a_loop_and_visits_are_still_timed(cycle, loops, pause_s):
    script = Script(loops=loops)
    for name in cycle * 200:
        script.run(name, 0.2)
        script.work(pause_s)
    assert script.slowed_s < 1.5
    for name in cycle:
        lengths_s = [window.end_s - window.start_s for window in script.windows[name]]
        assert len(lengths_s) > 180
        assert all(0.1999 < length_s < 0.2001 + pause_s for length_s in lengths_s)


def test_a_region_that_was_presumed_but_never_came_gives_no_window():
    script = Script(loops={"a": beside(frame("b").entry)})
    for name in "ab" * 30:
        script.run(name, 0.2)
    script.run("a", 0.2)
    windows, changed_s = len(script.windows["b"]), script.now_s
    for name in "ca" * 30:
        script.run(name, 0.2)
    assert len(script.windows["b"]) == windows > 20
    assert [time_s for time_s, name in script.moves if name == "b" and time_s >= changed_s] == [changed_s]


def test_a_callee_that_starts_with_its_loop_is_counted_where_it_returns():
    script = Script(loops={"kernel": beside(frame("kernel").entry)})
    with script.call("run"):
        for _ in range(2000):
            script.run("kernel", 0.015)
    assert script.slowed_s < 0.5
    assert seconds_per_work(script.windows["run"]) == pytest.approx(0.015)


def test_a_callee_with_a_loop_at_both_ends_is_not_counted():
    kernel = frame("kernel", "run")
    script = Script(loops={"kernel": beside(kernel.entry), "run": beside(kernel.return_address)})
    with script.call("run"):
        for _ in range(1000):
            script.run("kernel", 0.015)
            script.work(0.01)
    assert script.regions == {("run",)}
    assert script.slowed_s < 0.5
    assert not script.windows


@pytest.mark.parametrize(("slots", "visit_s", "rate_hz"), [(0, 0.4, 100), (0, 4, 10), (4, 0.4, 0)])
def test_samples_are_needed_only_without_probes_and_fewer_for_long_visits(slots, visit_s, rate_hz):
    script = Script(slots)
    for name in "ab" * 15:
        script.run(name, visit_s)
    assert script.rank.tracker.needed_rate_hz == pytest.approx(rate_hz, rel=0.1)


def test_short_calls_in_a_row_are_not_one_long_visit():
    script = Script()
    with script.call("loop"):
        for _ in range(300):
            script.run("short", 0.04)
    assert script.regions == {("loop",)}


def test_one_function_under_two_callers_is_two_regions():
    script = Script()
    for _ in range(20):
        for caller in "left", "right":
            with script.call(caller):
                script.run("solve", 0.25)
    assert script.regions == {("left", "solve"), ("right", "solve")}


def test_eight_regions_share_four_probes_and_polling_is_not_work():
    script, names = Script(), [f"r{n}" for n in range(8)]
    for _ in range(25):
        for name in names:
            script.run(name, 0.15)
        with script.call("poll"):
            for _ in range(60):
                script.run("MPI_Test", 0.004)
                script.work(0.001)
    assert script.regions == {(name,) for name in names}
    assert set(script.windows) == set(names)
    assert min(len(script.windows[name]) for name in names) >= 12


def test_many_regions_just_over_the_limit_are_all_found_in_a_few_rounds():
    script, names = Script(), [f"r{n}" for n in range(10)]
    for name in names * 14:
        script.run(name, 0.14)
    assert script.regions == {(name,) for name in names}


def test_uneven_visits_are_measured_soon_where_the_only_callee_runs_once_in_each():
    script = Script()
    for visit_s in (0.4, 0.6) * 5:
        with script.call("solve"), script.call("GOMP_parallel"):
            script.run("solve._omp_fn.0", visit_s)
    assert {window.unit for window in script.windows["solve"]} == {"visit"}


def test_a_hot_callee_is_dropped_before_it_costs_much():
    script = Script()
    with script.call("run"):
        for _ in range(250):
            with script.call("step"):
                for _ in range(200):
                    script.run("kernel", 0.0002)
    assert {window.unit for window in script.windows["run"]} == {"call of step"}
    assert script.hits < 1000  # of 50,000 calls


def test_with_only_hot_callees_there_is_no_measure_and_no_window():
    script = Script()
    with script.call("run"):
        for _ in range(40_000):
            script.run("kernel", 0.0002)
    assert script.regions == {("run",)}
    assert not script.windows
    assert script.hits < 500


def test_visits_of_changing_length_are_measured_by_their_steps():
    script, chance = Script(), random.Random(1)
    for _ in range(40):
        with script.call("solve"):
            for _ in range(chance.randint(15, 60)):
                script.run("iterate", 0.012)
        script.run("output", 0.03)
    assert {window.unit for window in script.windows["solve"]} == {"call of iterate"}
    assert seconds_per_work(script.windows["solve"]) == pytest.approx(0.012)


@pytest.mark.parametrize("epilogue_s", [0, 0.002, 0.08])
def test_windows_tile_each_visit_from_its_entry_to_its_return(epilogue_s):
    script, chance, visits_s = Script(), random.Random(1), []
    for _ in range(60):
        start_s = script.now_s
        with script.call("solve"):
            for _ in range(chance.randint(15, 60)):
                script.run("iterate", 0.012)
            script.work(epilogue_s)
        visits_s.append((start_s, script.now_s))
        script.run("output", 0.03)
    for start_s, end_s in visits_s[-30:]:
        windows = [window for window in script.windows["solve"] if start_s <= window.start_s < end_s]
        assert [w.start_s for w in windows] + [end_s] == [start_s] + [w.end_s for w in windows]
        assert end_s - start_s == pytest.approx(0.012 * sum(w.work for w in windows) + epilogue_s)
        assert min(w.end_s - w.start_s for w in windows) >= 0.02


def test_a_counter_that_is_no_longer_called_is_replaced():
    script = Script()
    with script.call("run"):
        for name, steps in ("early", 300), ("late", 1500):
            for _ in range(steps):
                script.run(name, 0.02)
    assert script.windows["run"][0].unit == "call of early"
    assert script.windows["run"][-1].unit == "call of late"


def test_a_region_whose_visits_turn_short_stops_being_one():
    script = Script()
    for visit_s, visits in (0.2, 20), (0.01, 100):
        for _ in range(visits):
            script.run("a", visit_s)
    assert ("a",) not in script.regions
    assert all(window.end_s - window.start_s > 0.1 for window in script.windows["a"])


def test_without_probes_steady_visits_seen_in_samples_serve():
    script = Script(slots=0)
    for _ in range(40):
        script.run("a", 0.4)
        script.run("b", 0.6)
    assert script.regions == {("a",), ("b",)}
    assert seconds_per_work(script.windows["a"]) == pytest.approx(0.4, rel=0.05)
    assert script.hits == 0


def test_without_probes_a_short_callee_is_still_no_region():
    script = Script(slots=0)
    with script.call("run"):
        for _ in range(1000):
            script.run("forces", 0.0137)
            script.run("rest", 0.0036)
    assert script.regions == {("run",)}


@pytest.mark.parametrize("kind", ["progress", "instructions"])
def test_marks_and_instructions_measure_a_region_with_nothing_to_count(kind):
    def counter(now_s):
        return CounterReading(round(200_000 * now_s), now_s, now_s)

    script = Script(counter=counter if kind == "instructions" else None)
    with script.call("run"):
        for step in range(300):
            script.work(0.05)
            script.progress = (10_000 * step, script.now_s) if kind == "progress" else None
    windows = script.windows["run"]
    assert len(windows) > 15
    assert seconds_per_work(windows) == pytest.approx(5e-6, rel=1e-4)


@pytest.mark.parametrize("slots", [0, 4])
def test_progress_marks_measure_a_program_that_mostly_sleeps(slots):
    script = Script(slots)
    with script.call("py_solve"):
        for step in range(1, 400):
            script.run("advance", 0.001)
            script.sleep(0.029)
            script.progress = step, script.now_s
    windows = script.windows["main"]
    assert sum(window.end_s - window.start_s for window in windows) > 4
    assert seconds_per_work(windows) == pytest.approx(0.03)


def test_exec_ends_the_region_and_voids_its_probes():
    script = Script()
    for _ in range(10):
        script.run("a", 0.3)
    script.call("a")
    script.rank.feed(Exec(script.now_s, PID))
    assert script.rank.tracker.take_events()[-1].region is None
    assert script.rank.tracker.probes() == []


@settings(max_examples=15)
@example([0.03125, 0.046875, 0.0546875, 0.25])  # The long call is counted as a step before it is timed.
@given(st.lists(st.floats(0.005, 0.06) | st.floats(0.16, 0.5), min_size=2, max_size=5))
def test_a_leaf_is_a_region_exactly_when_its_visits_are_long(visits_s):
    script = Script()
    for _ in range(25):
        for index, visit_s in enumerate(visits_s):
            script.run(f"f{index}", visit_s)
    assert script.regions - {()} == {(f"f{i}",) for i, visit_s in enumerate(visits_s) if visit_s > 0.1}
    times_s = [time_s for time_s, _ in script.moves]
    assert times_s == sorted(times_s)


def test_a_region_whose_function_is_hot_elsewhere_is_left_to_the_samples():
    script = Script()
    for round_number in range(60):
        with script.call("big"):
            script.run("shared", 0.4)
        with script.call("small"):
            for _ in range(300 if round_number > 2 else 0):
                script.run("shared", 0.0002)
    assert ("big", "shared") in script.regions
    assert seconds_per_work(script.windows["shared"]) == pytest.approx(0.4, rel=0.06)
    assert script.hits < 400  # of 17,000 calls


def test_python_functions_with_even_visits_count_as_measured_until_a_count_of_the_job_takes_over():
    script = Script()
    tracker = script.rank.tracker

    def steps(count):
        for _ in range(count):
            script.run("py_forward", 0.3)
            script.run("py_backward", 0.3)

    steps(8)
    assert tracker.is_measured
    tracker.pause(script.now_s)
    steps(1)
    script.windows.clear()
    script.forget_costs()
    steps(8)
    assert not script.windows and not tracker.probes() and script.samples < 8 * 0.6 * 9
    tracker.resume(script.now_s)
    steps(8)
    assert set(script.windows) == {"py_forward", "py_backward"}
