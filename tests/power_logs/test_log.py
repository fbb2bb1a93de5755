import contextlib
import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpctune.model.errors import HpctuneError
from hpctune.power_logs import source
from hpctune.power_logs.log import read_power_logs

SAME_LOG = {
    "plain": "t_s,watts\n0,1100.5\n1,1200\n2,1300\n",
    "Windows": "\ufefft_s,watts\r\n0,1100.5\r\n1,1200\r\n2,1300",
    "old Mac": "t_s,watts\r0,1100.5\r1,1200\r2,1300\r",
    "decimal comma": "T_S;Watts\n0;1100,5\n1;1200\n2;1300\n",
    "thousands points": "t_s;watts\n0;1.100,5\n1;1.200\n2;1.300\n",
    "thousands commas": 't_s,watts\n0,"1,100.5"\n1,"1,200"\n2,"1,300"\n',
    "title and blanks": "Rack 4, week 2\nRows,3\n\nt_s,watts,\n0,1100.5,\n\n1,1200,\n  \n2,1300,\n,,\n",
    "a tab in a note": "note,t_s,watts\nfirst\ttry,0,1100.5\nok,1,1200\nok,2,1300\n",
    "compact date apart": "date,time,watts\n20240304,235959.5,1100.5\n20240305,000000.5,1200\n"
    "20240305,000001.5,1300\n",
    "FreeIPMI": "t,Sensor,Value\n0,Current,1100.5\n1,Current,1200\n2,Current,1300\n",
    "row of units": "time\tpower\nms\tkW\n0\t1.1005\n1000\t1.2\n2000\t1.3\n",
    "aligned by spaces": "# time watts\n  0  1100.5\n  1  1200\n# note\n  2  1300\n",
    "repeated header": "t_s,watts\n0,1100.5\nt_s,watts\n1,1200\n2,1300\n",
    "units in names": "Elapsed (ms),POWER_MW,power_limit_w\n0,1100500,9\n1000,1200000,9\n2000,1300000,9\n",
    "units in cells": "t, power.draw\n0 s, 1.1005 kW\n1 s, 1.2 kW\n2 s, 1.3 kW\n",
    "unit column": "time,value,unit\n0,1.1005,kW\n1,1.2,kW\n2,1.3,kW\n",
    "a unit in each cell": "t,power\n0,1100.5 W\n1,1.2kW\n2,1300000 mW\n",
    "a unit in each row": "t,power,power_unit\n0,1.1005,kW\n1,1200,Watts\n2,1.3,kW\n",
    "unit in a title": "# Rack 4, power in kW\nt,power\n0,1.1005\n1,1.2\n2,1.3\n",
    "unit in a metric": "t,metric,value\n0,temp_c,40\n0,power_kw,1.1005\n1,power_kw,1.2\n2,power_kw,1.3\n",
    "many units": "t,value,unit\n0,40,C\n0,1100.5,W\n1,41,C\n1,1.2,kW\n2,1300,W\n",
    "energy by its unit": "t,value,unit\n0,0,kJ\n1,1.1005,kJ\n2,2.3005,kJ\n3,3.6005,kJ\n",
    "words beside power": "t,power_management,socket_power\n0,ON,1100.5\n1,ON,1200\n2,ON,1300\n",
    "footer": "t,watts,\n0,1100.5,\n1,1200,\n2,1300,\nt,watts,\n,CPU [#0]: X, Enhanced,,more\n",
    "summary": "System Time,Elapsed Time (sec),Power (W)\n9:00:00:000,0,1100.5\n9:00:01:000,1,1200\n"
    "9:00:02:000,2,1300\n\nTotal Elapsed Time (sec) = 2\n",
    "space in the time": "time watts\n2024-03-04 10:00:00 1100.5\n2024-03-04 10:00:01 1200\n"
    "2024-03-04 10:00:02 1300\n",
    "CodeCarbon": "timestamp,emissions,cpu_power,energy_consumed\n"
    + "".join(f"2024-03-04T10:00:0{t},1,9,{j / 3.6e6}\n" for t, j in enumerate([0, 1100.5, 2300.5, 3600.5])),
    "Unix milliseconds": "timestamp,watts\n1700000000000,1100.5\n1700000001000,1200\n1700000002000,1300\n",
    "past midnight": "time,watts\n23:59:59,1100.5\n00:00:00,1200\n00:00:01,1300\n",
    "date apart": "Date,Time,watts\n31/01/2024,23:59:59,1100.5\n01/02/2024,00:00:00,1200\n"
    "1/2/24,00:00:01,1300",
    "summer time": "time,watts\n2024-03-31T01:59:59+01:00,1100.5\n2024-03-31T03:00:00+02:00,1200\n"
    "2024-03-31T01:00:01.000Z,1300\n",
    "twelve hours": "time,watts\n3/4/2024 12:59:59 PM,1100.5\n3/4/2024 1:00:00 PM,1200\n"
    "3/4/2024 1:00:01 PM,1300",
    "month names": "time,watts\n4 Mar 2024 10:00:00,1100.5\n4 Mar 2024 10:00:01,1200\n"
    "4 Mar 2024 10:00:02,1300",
    "unsorted, repeated": "t_s,watts\n12,1300\n10,1100.5\n11,1150\n11,1250\n",
    "many metrics": "t,metric,value\n0,temp,40\n0,power,1100.5\n1,temp,41\n1,power,1200\n2,power,1300\n",
    "counter": "t_s,energy_uj\n0,5e6\n1,1105.5e6\n2,2305.5e6\n3,3605.5e6\n",
    "JSON rows": '[{"t": 0, "watts": 1100.5}, {"watts": "1200", "t": 1}, {"t": 2, "watts": 1300}]',
    "JSON, compact dates": '{"t": [20240304095959.5, 20240304100000.5, 20240304100001.5], '
    '"w": [1100.5, 1200, 1300]}',
    "a time of 0": "time,watts\n1700000000,1100.5\n0,7\n1700000001,1200\n1700000002,1300\n",
    "JSON lines": '{"t": 0, "watts": 1100.5}\n{"t": 1, "watts": 1200}\n{"t": 2, "watts": 1300}\n',
    "JSON columns": '{"t": [0, 1, 2], "watts": [1100.5, 1200, 1300]}',
    "JSON envelope": '{"ok": 1, "rows": [{"t": 0, "w": 1100.5}, {"t": 1, "w": 1200}, {"t": 2, "w": 1300}]}',
}


@pytest.mark.parametrize("form", SAME_LOG)
def test_every_way_to_save_a_log_gives_the_same_samples(read, form):
    log = read(SAME_LOG[form])
    assert log.time_s.tolist() == [0, 1, 2]
    assert log.watts.tolist() == pytest.approx([1100.5, 1200, 1300])


@pytest.mark.parametrize(
    ("contents", "flag", "options", "last"),
    [
        ("t_s,cpu_w,gpu_w\n0,1,2\n1,3,4\n", "--power-column", {"power_column": "GPU W"}, (1, 4)),
        ("t_s,watts,watts\n0,1,2\n1,3,4\n", "--power-column", {"power_column": "3"}, (1, 4)),
        ("0,5\n2,6\n", "--power-column", {"time_column": "1", "power_column": "2"}, (2, 6)),
        ("watts\n5\n6\n", "--period", {"period_s": 0.5}, (0.5, 6)),
        ("t_s;watts\n0;1,100\n1;1,200\n", "--decimal", {"decimal": ","}, (1, 1.2)),
        ("time,watts\n45000.5,1\n45000.53125,2\n", "--time-unit", {"time_unit": "d"}, (2700, 2)),
        ("time,watts\n1/2/2024 0:00,1\n2/2/2024 0:00,2\n", "--time-format",
         {"time_format": "%d/%m/%Y %H:%M"}, (86400, 2)),
        ("t_s,joules\n0,5\n2,5\n4,5\n6,8\n", "--energy-kind", {"energy_kind": "interval"}, (4, 4)),
        ("t_s,cpu_w,gpu_w\n0,1,2\n1,3,4\n", "--sum", {"sum": True}, (1, 7)),
        ("t_s,energy\n0,0\n1,0.0001\n2,0.0002\n", "0.0001 W: give --energy-unit",
         {"energy_unit": "kWh"}, (1, 360)),
        ("t_s,power\n0,9e7\n1,9e7\n", "--power-unit", {"power_unit": "uW"}, (1, 90)),
    ],
)  # fmt: skip
def test_what_is_ambiguous_is_refused_until_an_option_settles_it(read, contents, flag, options, last):
    with pytest.raises(HpctuneError, match=flag):
        read(contents)
    log = read(contents, **options)
    assert (log.time_s[-1], log.watts[-1]) == last


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "is empty"),
        ("t_s,watts\n0,nan\n1,\n", "has no readings"),
        ("Title\n\nt_s,watts\n0,1\n1,#DIV/0!\n", "line 5: '#DIV/0!' in 'watts' is not a number"),
        ("t_s,watts\n0,1\n1,2\nTotal,3\n", "line 4: 'Total'"),
        ("t_s,watts\n0,1\n1,2\n2,3,5\n", "line 4: more fields"),
        ("t_s,watts\n0,1\n1,2\n2,3,5,6,7\n", "line 4"),
        ("t_s,power\n0,900 W\n1,1.1 kV\n", "'1.1 kV'"),
        ("t_s,watts\n", "no samples"),
        ("t_s,joules\n0,5\n", "power takes two"),
        ("t_min,watts\n0,1\n1e308,2\n", "too large"),
        ("t_s,power_management\n0,ENABLED\n1,ENABLED\n", "only 't_s':"),
        ("t_s,watts\n0,1\n1,\x1b[2J\n", r"'\\x1b\[2J'"),
        ("[{" + '"a":[' * 100_000, "JSON"),
        (b"PAR1 cut short", "not readable Parquet"),
        (gzip.compress(b"t_s,watts\n0,1\n"), "unpack it"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_file_gets_one_line_that_names_the_cause(read, contents, message):
    with pytest.raises(HpctuneError, match=message) as error:
        read(contents)
    assert "\n" not in str(error.value)


def test_a_file_that_is_read_whole_is_refused_past_the_limit(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_WHOLE_CHARS", 20)
    with pytest.raises(HpctuneError, match="split it"):
        read(SAME_LOG["JSON rows"])


def test_missing_readings_keep_their_place_on_the_axis(read):
    log = read("t_s,watts\n0,NaN\n1,100\n2,\n3,-1\n9,0\n")
    assert log.time_s.tolist() == [0, 1, 2, 3, 9]
    np.testing.assert_equal(log.watts, [np.nan, 100, np.nan, np.nan, 0])


@pytest.mark.parametrize(
    "times",
    [
        "2024/03/04 09:59:59.500|2024/03/04 10:00:01.500",
        "4.3.2024 9:59:59.500|4.3.2024 10:0:1.500",
        "09:59:59:050|10:00:01:050",
        "9:59:59:5|10:0:1:005",
        "11:59:59 AM|12:00:01 PM",
        "11:59:59 pm|12:00:01 am",
        "59:59.5|00:01.5",
        "23:59:59|1-00:00:01",
        "0 days 23:59:59|1 days 00:00:01",
        "2024-03-04_09-59-59|2024-03-04_10-00-01",
        "2024-03-04-09_59_59|2024-03-04-10_00_01",
        "20240304 09:59:59|20240304 10:00:01",
        "20240304T095959Z|20240304T100001Z",
        "20240304095959|20240304100001",
        "20240304095959.250|20240304100001.250",
        "20240304095959250|20240304100001250",
        "20240304095959250000|20240304100001250000",
        "20240304T095959.25Z|20240304T100001.25Z",
        "20240304_095959_250|20240304_100001_250",
        "20240304-095959.25|20240304-100001.25",
        '"20240304095959,25"|"20240304100001,25"',
        "1/2/2024 23:59:59|2/2/2024 00:00:01",
        "1/2/2024 23:59:59|1/3/2024 00:00:01",
        "[2024-03-04 09:59:59]|[2024-03-04 10:00:01]",
        "04/Mar/2024:09:59:59 +0100|04/Mar/2024:10:00:01 +0100",
        "Feb 29 23:59:59|Mar  1 00:00:01",
        "Mon Mar  4 09:59:59 CET 2024|Mon Mar  4 10:00:01 CET 2024",
        "Sun Mar 31 01:59:59 CET 2024|Sun Mar 31 03:00:01 CEST 2024",
        "Sun Nov  3 01:59:59 AM EDT 2024|Sun Nov  3 01:00:01 AM EST 2024",
        "Mon 04 Mar 2024 09:59:59 AM UTC|Mon 04 Mar 2024 10:00:01 AM UTC",
        "2024-03-04 09:59:59.5 +0000 UTC|2024-03-04 10:00:01.5 +0000 UTC",
    ],
)
def test_times_as_tools_write_them(read, times):
    log = read("time,watts\n" + "".join(f"{time},100\n" for time in times.split("|")))
    assert log.time_s.tolist() == [0, 2]


def test_of_many_columns_only_numbers_are_offered_and_the_widest_first(read):
    names = [f"Core {n} Power [W]" for n in range(30)] + ["CPU Package Power [W]", "Total System Power [W]"]
    with pytest.raises(HpctuneError, match=r"columns, 'Total System Power \[W\]', 'CPU Package") as error:
        read(f"t_s,total_power_mode,{','.join(names)}\n" + "".join(f"{t},on{',5' * 32}\n" for t in range(3)))
    assert "mode" not in str(error.value)


def test_an_absurd_power_in_a_stated_unit_is_read_and_questioned(read):
    log = read("t_s,power_kw\n0,250000\n1,250000\n")
    assert log.watts[0] == 2.5e8 and "2.5e+08 W, which is odd" in log.notices[0]


@pytest.mark.parametrize("period_s", [1e308, 1e-320, 0, -1, np.nan])
def test_an_absurd_period_is_refused(read, period_s):
    with pytest.raises(HpctuneError, match="--period must be from"):
        read("watts\n5\n6\n", period_s=period_s)


def test_a_counter_that_wraps_leaves_a_gap(read):
    log = read("t_s,energy_j\n0,700\n1,800\n3,1000\n4,50\n5,150\n")
    np.testing.assert_equal(log.watts, [100, 100, np.nan, 100])
    assert "Counter wraps or resets, taken as missing: 1" in log.notices


def test_each_node_of_a_parquet_table_is_a_log_on_one_axis(tmp_path):
    times = pd.date_range("2024-01-01", periods=4, freq="500ms", tz="Europe/Paris")
    frame = pd.DataFrame({"host": ["a", "b"] * 2, "watts": [1, 2, 3, 4]}, pd.Index(times, name="time"))
    frame.to_parquet(tmp_path / "log")

    logs = read_power_logs(tmp_path / "log")

    assert [(log.node, *log.time_s, *log.watts) for log in logs] == [("a", 0, 1, 1, 3), ("b", 0.5, 1.5, 2, 4)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(list(SAME_LOG.values())),
    st.integers(0, 90),
    st.integers(0, 9),
    st.text('09,;.":-e \n{[#'),
)
def test_damage_never_gives_a_traceback_or_a_falling_time(read, log, start, length, damage):
    with contextlib.suppress(HpctuneError):
        assert (np.diff(read(log[:start] + damage + log[start + length :]).time_s) > 0).all()
