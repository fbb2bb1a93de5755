import json
from pathlib import Path

import pytest

from hpctune.cli.app import main

HEADER = "machine,workload,core_mhz,uncore_mhz,repeat,time_s,energy_j,energy_scope\n"
TABLE = HEADER + (
    "m,stream,2400,,0,10,2000,node\nm,stream,2400,,1,30,9000,node\nm,stream,2400,,2,9,1900,node\n"
    "m,stream,2000,,0,10.2,1700,node\nm,stream,1600,,0,13,1600,node\n"
    "m,[bold]\x1b[2Jdgemm,2400,,0,5,1000,node\nm,[bold]\x1b[2Jdgemm,2000,,0,6,1100,node\n"
    "m,[bold]\x1b[2Jdgemm,1600,,0,7.5,1300,node\n"
)


@pytest.fixture
def simulate(tmp_path, capsys):
    def call(table, *arguments):
        (tmp_path / "surface.csv").write_text(table)
        status = main(["simulate", str(tmp_path / "surface.csv"), *arguments])
        return status, *capsys.readouterr()

    return call


def test_json_gives_the_contracts_figures(simulate):
    status, out, _ = simulate(TABLE, "--json")

    stream, dgemm = json.loads(out)["surfaces"]
    assert status == 0 and json.loads(out)["simulated"]
    assert (stream["workload"], stream["best_saving_percent"], dgemm["best_saving_percent"]) == (
        "stream",
        15,
        0,
    )
    assert stream["saving_percent"] > 10.5 and stream["slowdown_percent"] < 5
    assert dgemm["saving_percent"] > -0.5


def test_the_sample_table_opens(simulate):
    sample = Path(__file__).parents[1] / "formats/surface-table.csv"
    (stream,) = json.loads(simulate(sample.read_text(), "--windows=5", "--json")[1])["surfaces"]
    assert stream["best_saving_percent"] == pytest.approx(12.5)


def test_the_table_is_marked_simulated_and_keeps_names_as_text(simulate):
    _, out, _ = simulate(TABLE, "--policy", "static", "--core-mhz", "1600", "--windows", "5")

    assert out.startswith("Simulated") and "[bold]\\x1b[2Jdgemm" in out
    assert ["stream", "20.0%", "!", "30.0%", "15.0%", "133%"] in [line.split() for line in out.splitlines()]
    assert max(map(len, out.splitlines())) <= 80


def test_a_spreadsheets_spelling_gives_the_same_result(simulate):
    saved = (
        "My runs\n\n"
        + TABLE.replace(",", ";").replace(".", ",").replace("core_mhz", "Core MHz", 1)
        + ";;;;;;;\nTotal;;;;;90;20000;\n"
    )
    saved = saved.replace("stream;1600", "Stream;1600")

    assert simulate(saved, "--json", "--windows", "20") == simulate(TABLE, "--json", "--windows", "20")


def test_workloads_can_be_the_regions_of_one_job(simulate):
    (job,) = json.loads(simulate(TABLE, "--json", "--together", "--windows", "5")[1])["surfaces"]

    assert (job["best_saving_percent"], job["best_per_region_saving_percent"]) == (0, 10)


def test_a_later_run_uses_stored_maps(capsys):
    savings = []
    for runs in "12":
        main(["simulate", "--workload", "memory share 1", "--windows", "150", "--runs", runs, "--json"])
        savings.append(json.loads(capsys.readouterr().out)["surfaces"][0]["saving_percent"])

    assert savings[1] != savings[0] and min(savings) > 8


def test_nan_is_not_a_percentage(simulate):
    assert simulate(TABLE, "--noise", "nan")[:2] == (2, "")


@pytest.mark.parametrize(
    ("table", "arguments", "advice"),
    [
        ("t_s,watts\n0,1\n1,2\n", [], "needs the columns"),
        (HEADER + "m,w,2400,,0,,,node\n", [], "no row"),
        (HEADER + "m,w,2400,,0,0,5,node\n", [], "time_s 0 in data row 1"),
        (HEADER + "m,w,2400000,,0,1,5,node\n", [], "in MHz"),
        (HEADER + "m,w,2400,1000,0,1,5,node\nm,w,2000,2000,0,1,5,node\n", [], "2400 and 2000 MHz"),
        (HEADER + "m,w,2400,1000,0,1,5,node\nm,w,2000,,0,1,5,node\n", [], "only some rows"),
        (HEADER + "m,w,2400,,0,1,5,node\nm,w,2000,,0,1000,5,node\n", [], "units"),
        (TABLE + "m,third,2400,,0,1,1,node\n", ["--together"], "same clocks"),
        (TABLE, ["--workload", "steam"], "'stream'"),
        (TABLE, ["--policy", "best"], "guarded"),
    ],
)
def test_bad_input_gets_one_line_of_advice(simulate, table, arguments, advice):
    status, out, error = simulate(table, *arguments)

    assert (status, out, error.count("\n")) == (2, "", 1)
    assert advice in error


def test_under_a_power_cap_it_gives_the_mean_power_and_the_least_slowdown(simulate):
    """The stream draws 200 W, 167 W at 2% slower, and 123 W at 30% slower."""
    _, out, _ = simulate(TABLE, "--power-cap", "170", "--windows", "100", "--json")
    stream, dgemm = json.loads(out)["surfaces"]
    assert stream["best_slowdown_percent"] == pytest.approx(1.8, abs=0.01)
    assert 160 < stream["mean_w"] < 171 and stream["share_over"] == 0
    assert dgemm["best_slowdown_percent"] is None and dgemm["mean_w"] > 172

    status, out, _ = simulate(TABLE, "--power-cap", "170", "--windows", "20", "--nodes", "2")
    assert status == 0 and "170 W cap" in out and "equal caps" in out


@pytest.mark.parametrize("watts", ["0", "-5", "nan", "inf"])
def test_a_power_cap_must_be_a_number_of_watts(simulate, watts):
    status, _, err = simulate(TABLE, "--power-cap", watts)
    assert status != 0 and "--power-cap is in watts" in err


@pytest.mark.parametrize("flags", [(), ("--power-cap", "180", "--nodes", "2")])
def test_a_long_name_stays_whole(simulate, flags):
    name = "quantum_espresso_ausurf112_on_two_sockets_with_smt"
    _, out, _ = simulate(TABLE.replace("stream", name), "--windows", "5", *flags)
    (row,) = [line.split() for line in out.splitlines() if name in line]
    assert sum(word.endswith("%") for word in row) >= 3 and "…" not in out
