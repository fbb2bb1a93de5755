"""Long logs, made by shrinking the pieces and the room for samples."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from hpctune import api
from hpctune.model.errors import HpctuneError
from hpctune.power_logs import collector, source
from hpctune.power_logs.log import read_power_logs
from tests.support.runs import write_run

ROWS = 900
TIMES = pd.date_range("2024-03-04 23:55:00", periods=ROWS, freq="s")
WATTS = (np.repeat([100, 200, 150], ROWS // 3) + np.arange(ROWS) % 7).tolist()


@pytest.fixture
def shrink(monkeypatch):
    def to(max_samples=None, characters=2000):
        monkeypatch.setattr(source, "HEAD_CHARS", 500)
        monkeypatch.setattr(source, "PIECE_CHARS", characters)
        monkeypatch.setattr(source, "PIECE_ROWS", 101)
        if max_samples:
            monkeypatch.setattr(collector, "MAX_SAMPLES", max_samples)
            monkeypatch.setattr(collector, "MIN_SAMPLES_PER_SERIES", 10)

    return to


def table(header, *blocks, order=1):
    """Each block is a format for the rows of one time."""
    joules = np.cumsum(WATTS)
    return header + "".join(
        block.format(n=n, t=TIMES[n], w=WATTS[n], v=WATTS[n] + 300, j=joules[n]) + "\n"
        for block in blocks
        for n in range(ROWS)[::order]
    )


LOGS = {
    "plain": table("t_s,watts\n", "{n},{w}"),
    "newest first": table("t_s,watts\n", "{n},{w}", order=-1),
    "a title and a footer": table("Power in kW\nt_s;power\n", "{n};0,{w}") + "\nThe end\n",
    "times of day": table("time,watts\n", "{t:%H:%M:%S},{w}"),
    "month first": table("time,watts\n", "{t:%m/%d/%Y %H:%M:%S},{w}"),
    "date apart": table("date,time,watts\n", "{t:%d.%m.%Y},{t:%H:%M:%S},{w}"),
    "a counter": table("t_s,joules\n", "{n},{j}"),
    "a counter, newest first": table("t_s,joules\n", "{n},{j}", order=-1),
    "rows in turn": table("t_s,card,watts\n", "{n},a,{w}\n{n},b,{v}"),
    "rows in turn, with no name": table("t_s,watts\n", "{n},{w}\n{n},{v}\n{n},50"),
    "one series after another": table("t_s,card,watts\n", "{n},a,{w}", "{n},b,{v}"),
    "one node after another": table("t_s,host,gpu,watts\n", "{n},a,0,{w}", "{n},b,0,{v}", "{n},b,1,{w}"),
    "a note that changes": table("t_s,note,watts\n", "{n},a,{w}").replace("\n500,a", '\n500,"b\nc"'),
    "power after the others": table(
        "t_s,_field,_value\n", "{n},volts,230", "{n},joules,{j}", "{n},watts,{w}"
    ),
    "JSON lines": table("", '{{"t": {n}, "watts": {w}}}'),
}


def described(logs):
    return [(each.node, each.time_s.tolist(), each.watts.tolist()) for each in logs]


@pytest.mark.parametrize("form", LOGS)
def test_a_log_in_pieces_gives_what_it_gives_whole_and_keeps_its_energy_when_averaged(saved, shrink, form):
    path = saved(LOGS[form])
    whole = read_power_logs(path)
    shrink()
    assert described(read_power_logs(path)) == described(whole)
    shrink(max_samples=300)
    averaged = read_power_logs(path)
    assert sum(len(each.watts) for each in averaged) <= 300
    for one, every in zip(averaged, whole, strict=True):
        assert (one.node, one.averaged.samples, one.averaged.last_s) == (
            every.node,
            len(every.watts),
            every.time_s[-1],
        )
        assert one.watts @ one.averaged.held_s == pytest.approx(every.watts.sum())


@pytest.mark.parametrize("start", ["2024-03-30 23:30", "2024-10-26 23:30"])
@pytest.mark.parametrize("in_turn", [False, True])
def test_a_change_of_summer_time_is_undone_in_dates_with_no_zone(saved, shrink, start, in_turn):
    times = pd.date_range(start, periods=200, freq="min", tz="UTC").tz_convert("Europe/Berlin")
    rows = sorted(((node, time) for node in "ab" for time in times), key=lambda row: row[in_turn])
    path = saved(
        "time,node,watts\n" + "".join(f"{time:%Y-%m-%d %H:%M:%S},{node},100\n" for node, time in rows)
    )
    shrink()
    logs = read_power_logs(path)
    assert [each.time_s.tolist() for each in logs] == [list(range(0, 12_000, 60))] * 2
    assert "summer time" in logs[0].notices[0]


def test_an_hour_with_no_rows_on_a_weekday_stays_a_gap(read):
    times = ["01:58", "01:59", "03:00", "03:01"]
    assert read("time,watts\n" + "".join(f"2024-03-28 {time}:00,5\n" for time in times)).time_s[-1] == 3780


def test_parquet_is_read_in_pieces_too(tmp_path, shrink):
    folder = write_run(tmp_path, nodes=2, turns=1) / "power"
    whole = described(read_power_logs(folder))
    shrink()
    assert described(read_power_logs(folder)) == whole


def test_a_long_log_keeps_its_phases_its_gap_and_its_own_figures(saved, shrink):
    rows = [
        f"{n + 500 * (n >= 450)},{'' if n == 9 else 262243 if n == 700 else w}\n" for n, w in enumerate(WATTS)
    ]
    path = saved("t_s,watts\n" + "".join(rows))
    whole = api.phases(path).to_dict()
    shrink(max_samples=300)
    found = api.phases(path).to_dict()
    assert [round(phase["mean_w"]) for phase in found["phases"]] == [103, 203, 153]
    assert found["traces"][0] | {"iteration": None} == pytest.approx(whole["traces"][0] | {"iteration": None})
    assert "line 702" in found["notices"][0] and "averaged to a sample every 4 s" in found["notices"][1]


def test_a_model_gets_the_log_at_its_own_rate(saved, shrink):
    shrink(max_samples=100)
    (found,) = read_power_logs(saved(LOGS["plain"]), longest_step_s=2)
    assert len(found.watts) == ROWS / 2


@pytest.mark.parametrize("row", ["800,x", "800,1,2", "800,1,2,3,4"])
def test_a_fault_in_a_later_piece_names_its_line(read, shrink, row):
    shrink()
    with pytest.raises(HpctuneError, match="line 802"):
        read(LOGS["plain"].replace(f"\n800,{WATTS[800]}\n", f"\n{row}\n"))


def test_memory_does_not_grow_with_the_rows(saved, shrink):
    shrink(max_samples=5000, characters=50_000)
    peaks = []
    for rows in 20_000, 20_000, 100_000:  # the first run imports
        path = saved("t_s,watts\n" + "".join(f"{n},{100 + n % 7}\n" for n in range(rows)))
        tracemalloc.start()
        read_power_logs(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
