import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.labelled import read_labelled
from hpctune.power_logs.log import read_power_logs
from hpctune.power_logs.options import LogOptions

WATTS = (60, 200, 210)
DMON = "# gpu   pwr gtemp mtemp    sm  mclk\n# Idx     W     C     C     %   MHz\n"
DATED_DMON = "#Date      Time       gpu   pwr gtemp\n#YYYYMMDD  HH:MM:SS   Idx     W     C\n"
DCGM = "#Entity   POWER       TMPTR\nID        W           C\n"

# A header, whether it comes again and again, a row of device `n` at second `t`, and the last series' name.
LOGS = {
    "nvidia-smi dmon": (DMON, True, "{n:5}{w:6}    51     -    90  1200", "gpu=2"),
    "dmon with dates": (DATED_DMON, True, " 20250223  10:00:{t:02} {n:5}{w:6}    51", "gpu=2"),
    "dcgmi dmon": (DCGM, True, "GPU {n}     {w}.000     61", "Entity=2"),
    "dcgmi with no units": ("#Entity   POWER  TMPTR\nID\n", True, "GPU {n}     {w}.000     61", "Entity=2"),
    "a known name": ("t_s,index,watts\n", False, "{t}.{n},{n},{w}", "index=2"),
    "any name": ("t_s,temp,rail,watts\n", False, "{t},{t}{n},r{n},{w}", "rail=r2"),
    "any name, read in turn": ("t_s,card,watts\n", False, "{t}.00{n},{n},{w}", "card=2"),
    "any name, no times": ("card,watts\n", False, "{n},{w}", "card=2"),
    "no name": ("t_s,watts\n", False, "{t},{w}", "row=3"),
    "no name, read in turn": (
        "timestamp, power.draw\n",
        False,
        "2024/03/04 10:00:{t:02}.00{n}, {w} W",
        "row=3",
    ),
}


def written(form):
    header, repeats, row, _ = LOGS[form]
    return "".join(
        header * (t == 0 or (repeats and t == 5))
        + "".join(row.format(t=t, n=n, w=watts + t % 2) + "\n" for n, watts in enumerate(WATTS))
        for t in range(10)
    )


@pytest.mark.parametrize("form", LOGS)
def test_rows_that_take_turns_are_series_of_their_own_or_their_sum(saved, form):
    path = saved(written(form))
    logs = read_power_logs(path, LogOptions(period_s=1))
    assert [(log.watts.mean(), round(np.ptp(log.time_s))) for log in logs] == [(w + 0.5, 9) for w in WATTS]
    assert logs[-1].node == LOGS[form][-1] and "--sum adds them up" in logs[0].notices[0]
    (total,) = read_power_logs(path, LogOptions(period_s=1, sum=True))
    assert total.watts.tolist() == [470, 473] * 5


def test_a_name_typed_another_way_is_the_same_series(saved):
    logs = read_power_logs(saved(written("any name").replace("r1,", "R1.,", 1)))
    assert [len(log.watts) for log in logs] == [10] * 3


def test_a_series_is_chosen_by_its_name(read):
    assert read(written("nvidia-smi dmon"), period_s=1, where=("gpu=1",)).watts.mean() == 200.5


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sets(st.tuples(*[st.sampled_from("ab")] * 3), min_size=2), st.randoms(use_true_random=False))
def test_any_columns_in_any_order_give_each_series_once(saved, series, random):
    watts = {key: 10.0 * n for n, key in enumerate(sorted(series), 1)}
    rows = [f"{t},{','.join(key)},{w}\n" for t in range(6) for key, w in watts.items()]
    random.shuffle(rows)
    logs = read_power_logs(saved("t_s,scope,target,part,watts\n" + "".join(rows)))
    assert sorted(log.watts.tolist() for log in logs) == [[w] * 6 for w in watts.values()]


@pytest.mark.parametrize(
    "watts",
    [np.repeat([100, 200, 100], [13, 14, 13]), np.repeat(np.arange(100, 110), 4)],
    ids=["a coarse clock", "copies"],
)
def test_rows_that_show_one_meter_are_merged(read, watts):
    log = read("t_s,watts\n" + "".join(f"{n // 4},{w}\n" for n, w in enumerate(watts)))
    assert log.watts.tolist() == watts.reshape(-1, 4).mean(axis=1).tolist()


def test_a_change_of_rate_is_one_series(read):
    times = [*np.arange(60) / 20, *range(3, 30)]
    assert len(read("t_s,watts\n" + "".join(f"{t},{100 + n % 2}\n" for n, t in enumerate(times))).watts) == 87


def test_a_sum_is_missing_where_a_series_is_and_names_a_dead_one(read):
    rows = [f"{t},0,100\n{t},2,\n" + f"{t},1,50\n" * (t < 4) for t in range(7)]
    log = read("t_s,gpu,watts\n" + "".join(rows), sum=True)
    np.testing.assert_equal(log.watts, [150] * 5 + [np.nan] * 2)
    assert "The sum lacks 'gpu=2', with no reading" in log.notices


def test_series_that_never_overlap_have_no_sum(read):
    with pytest.raises(HpctuneError, match="no time in common"):
        read("t_s,gpu,watts\n0,0,1\n1,0,1\n8,1,1\n9,1,1\n", sum=True)


def test_each_counter_is_read_apart_before_the_sum(read):
    rows = [f"{t},{socket},{(socket + 1) * (1000 + 50 * t)}\n" for t in range(5) for socket in (0, 1)]
    assert read("t_s,socket,energy_j\n" + "".join(rows), sum=True).watts.tolist() == [150] * 4


def test_a_labelled_set_of_several_series_needs_a_choice(saved):
    rows = [f"{run},cg,{t},{n},{w}\n" for run in "ab" for t in range(4) for n, w in enumerate(WATTS)]
    path = saved("trace_id,label,t_s,card,watts\n" + "".join(rows))
    with pytest.raises(HpctuneError, match=r"by 'card'.*--sum"):
        read_labelled(path)
    assert [trace.watts.tolist() for trace in read_labelled(path, LogOptions(sum=True))] == [[470] * 4] * 2
