import numpy as np
import pytest

from hpctune import api
from hpctune.power_logs.glitches import impossible
from hpctune.power_logs.labelled import read_labelled

NODE_W = np.repeat([100.0, 200, 100], 40) + np.arange(120) % 3 - 1


def log_with(cells, header="timestamp,power_w", values=NODE_W):
    rows = (f"{1747215000 + t},{cells.get(t, value)}\n" for t, value in enumerate(values))
    return header + "\n" + "".join(rows)


@pytest.mark.parametrize(
    "cell", ["262243.3", "140737488355328.0", "65535", "6553.5", "3.4e38", "1e308", "+Inf"]
)
def test_an_impossible_sample_is_left_out_and_its_line_named(read, cell):
    log = read(log_with({100: cell}))
    np.testing.assert_equal(log.watts, np.where(np.arange(120) == 100, np.nan, NODE_W))
    assert "line 102" in log.notices[0]


@pytest.mark.parametrize(("mark", "count"), [(65535, 30), (2147483632, 100), (140737488355328, 100)])
def test_a_mark_for_no_value_is_left_out_however_long_it_lasts(read, mark, count):
    log = read(log_with(dict.fromkeys(range(10, 10 + count), mark)))
    assert np.isnan(log.watts).sum() == count and f"and {count - 3} more" in log.notices[0]


@pytest.mark.parametrize("cell", [0, 2**32])
def test_a_counter_with_one_wrong_reading_keeps_its_power(read, cell):
    log = read(log_with({50: cell}, "timestamp,energy_j", 1e6 + 150 * np.arange(120)))
    assert set(log.watts[~np.isnan(log.watts)]) == {150} and np.isnan(log.watts).sum() == 2


@pytest.mark.parametrize(
    "watts",
    [
        [9] * 200 + [690] + [9] * 200,
        [400] * 200 + [5500, 5600, 5450, 5580, 5610] + [400] * 200,
        [400, 400, 400, 400, 5500, 5600] * 30,
        [0.01] * 100 + [2] + [0.01] * 100,
        [0] * 100 + [3000] + [0] * 100,
        [3] * 10 + [30_000] * 50,
    ],
    ids=[
        "a GPU's burst",
        "eight GPUs start",
        "their bursts",
        "a board wakes",
        "off",
        "a rack is switched on",
    ],
)
def test_a_real_leap_stays(watts):
    assert not impossible(np.array(watts, float)).any()


def test_labelled_sets_and_arrays_are_screened_too(saved):
    watts = np.where(np.arange(120) == 7, 262243.3, NODE_W)
    told = []
    rows = "".join(f"cg,{t},{w}\n" for t, w in enumerate(watts))
    (trace,) = read_labelled(saved("label,t_s,watts\n" + rows), notify=told.append)
    assert np.nanmax(trace.watts) == 201 and "line 9" in told[0]
    found = api.phases(watts).to_dict()
    assert found["traces"][0]["mean_w"] == pytest.approx(133.6, abs=0.1) and "index 7" in found["notices"][0]
