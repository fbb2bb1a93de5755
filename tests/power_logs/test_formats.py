import json

import pandas as pd
import pytest

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.log import read_power_logs
from tests.support.runs import write_run

WATTS_UP = "#h,-,2,W,V;\r\n#d,-,18,1005,2301,7;\0\r\n#d,-,18,0,2300,0;\r\0\n#d,-,18,2000,2299,9;\r\n"
PERF_CSV = """# started on Monday

  0.500000000,S0,1,30.25,Joules,power/energy-pkg/,500000,100.00,,
  0.500000000,S1,1,20.00,Joules,power/energy-pkg/,500000,100.00,,
  0.500000000,S0,1,4.00,Joules,power/energy-ram/,500000,100.00,,
  2.500000000,S0,1,300.00,Joules,power/energy-pkg/,500000,100.00,,
  2.500000000,S1,1,100.00,Joules,power/energy-pkg/,500000,100.00,,
  2.500000000,S0,1,10.00,Joules,power/energy-ram/,500000,100.00,,
"""
PERF_TEXT = """#  time   counts unit events
  10.000000000   1,005.00 Joules power/energy-pkg/
  20.000000000   2,000.00 Joules power/energy-pkg/
"""
BLOCK = "Core\tCPU\tBusy%\tPkgWatt\tRAMWatt\n-\t-\t50\t{}\t3.5\n0\t0\t50\t70\t2\n0\t1\t50\n"
TURBOSTAT = "turbostat version 2023\nRAPL: 262 sec. range\n" + BLOCK.format(100.5) + BLOCK.format(200)
TURBOSTAT_JOULES = "Time_Of_Day_Seconds\tPkg_J\n1700000000.5\t9\n1700000002.5\t201\n1700000004.5\t400\n"
LIKWID = """CPU name:\tExample
# GID|MetricsCount|CpuCount|Total runtime [s]|Clock [MHz]|Power [W]|Power DRAM [W]
1,3,3,1.0,2000,2000,2000,60.5,-,40,5,0,5
step 1 of 2
1,3,3,2.0,2000,20step 2
1,3,3,3.0,2000,2000,2000,100,0,100,6,0,6
"""
PCM = """System,System,System,System,Proc Energy (Joules),
Date,Time,Proc Energy (Joules),DRAM Energy (Joules),SKT0,
2024-05-01,09:00:00.000,3,1,3,
2024-05-01,09:00:00.500,50.25,1,9,
2024-05-01,09:00:01.500,200,4,9,
"""
EAR = """JOBID;NODENAME;ITER_TIME_SEC;DC_NODE_POWER_W;PCK_POWER_W;TIMESTAMP;ELAPSED
7;n1;1.5;100.5;80;1700000000;0
7;n1;1.5;200;90;1700000010;10
"""
KWOLLECT = json.dumps(
    [
        {
            "timestamp": f"2024-05-01T09:00:0{second}+02:00",
            "device_id": "n1",
            "metric_id": metric,
            "value": value,
        }
        for second, metric, value in (
            (0, "bmc_node_power_watt", 90),
            (1, "wattmetre_power_watt", 100.5),
            (2, "wattmetre_power_watt", 200),
        )
    ]
)


@pytest.mark.parametrize(
    ("contents", "options", "name", "time_s", "watts"),
    [
        (WATTS_UP, {}, "Watts Up", [0, 1, 2], [100.5, 0, 200]),
        (PERF_CSV, {}, "perf stat", [0, 2], [100.5, 200]),
        (PERF_CSV, {"power_column": "power/energy-ram/"}, "perf stat", [0, 2], [8, 5]),
        (PERF_TEXT, {}, "perf stat", [0, 10], [100.5, 200]),
        (TURBOSTAT, {}, "turbostat", [0, 5], [100.5, 200]),
        (TURBOSTAT, {"period_s": 60, "power_column": "RAMWatt"}, "turbostat", [0, 60], [3.5, 3.5]),
        (TURBOSTAT_JOULES, {}, "turbostat", [0, 2], [100.5, 200]),
        (LIKWID, {}, "LIKWID", [0, 2], [100.5, 200]),
        (PCM, {}, "Intel PCM", [0, 1], [100.5, 200]),
        (EAR, {}, "EAR", [0, 10], [100.5, 200]),
        (KWOLLECT, {}, "Kwollect", [0, 1], [100.5, 200]),
        (KWOLLECT, {"where": ("metric_id=bmc_node_power_watt",)}, "Kwollect", [0], [90]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_native_formats(read, contents, options, name, time_s, watts):
    log = read(contents, **options)
    assert log.source.startswith(name)
    assert (log.time_s.tolist(), log.watts.tolist()) == (time_s, watts)


def test_an_assumed_period_is_stated(read):
    assert "5 s a sample is assumed" in read(TURBOSTAT).notices[0]
    assert read(TURBOSTAT, period_s=60).notices == []


def test_a_garbled_perf_row_is_not_passed_over(read):
    with pytest.raises(HpctuneError, match="line 4"):
        read(PERF_CSV.replace("20.00", "2?.00"))


def perf_rows(*times_s):
    return "".join(f"{time_s:.9f},20.00,Joules,power/energy-pkg/,1,100.00,,\n" for time_s in times_s)


def test_the_tail_of_a_perf_log_has_no_false_first_sample(read):
    assert read(perf_rows(600, 601, 602, 603)).watts.tolist() == [20, 20, 20]


def test_two_runs_of_perf_in_one_file_are_not_interleaved(read):
    with pytest.raises(HpctuneError, match="start again"):
        read(perf_rows(1.001, 2.001, 3.001, 1.002, 2.002, 3.002))


def test_the_power_of_a_run_is_totalled_and_stays_simulated(tmp_path):
    logs = read_power_logs(write_run(tmp_path, nodes=2, turns=1, simulated=True) / "power")
    assert [(log.node, log.watts[0], log.simulated) for log in logs] == [("n1", 200, True), ("n2", 200, True)]


def test_the_sliver_that_ends_a_run_is_left_out(tmp_path):
    frame = pd.read_parquet(write_run(tmp_path / "run", turns=1) / "power")
    last = frame[frame["time"] == frame["time"].max()]
    sliver = last.assign(time=last["time"] + pd.Timedelta("2ms"), interval_s=0.002, watts=900.0)
    pd.concat([frame, sliver]).to_parquet(tmp_path / "power.parquet")
    (log,) = read_power_logs(tmp_path / "power.parquet")
    assert (len(log.watts), log.watts.max()) == (100, 200)


def test_codecarbon_with_a_row_for_each_run_is_no_trace(read):
    with pytest.raises(HpctuneError, match="one row for each run"):
        read("timestamp,run_id,emissions,energy_consumed\n1,a,1,0.1\n2,b,1,0.2\n")
