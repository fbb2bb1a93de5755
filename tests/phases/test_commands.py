import os

import numpy as np
import pandas as pd
import pytest

from hpctune import api
from hpctune.analysis.phases.examples import read_examples
from hpctune.phases.naming.regions import SampledCode, name_by_region, short_names
from hpctune.phases.table import Span
from hpctune.store.run_folder import parts, series
from tests.support import traces
from tests.support.runs import COMPUTE, MEMORY, write_node, write_run

AWKWARD = "=[bold]x$^$\x1b[2J"


@pytest.fixture
def log(tmp_path):
    return traces.write_log(tmp_path / "meter.csv", np.repeat([60, 200, 60], 40))


def labels(result):
    return [phase["label"] for phase in result["phases"]]


def test_a_bare_log(cli, log):
    assert cli("phases", log, "--json")["phases"][1] == {
        "node": "meter", "start_s": 40, "end_s": 80, "label": "A", "confidence": None,
        "mean_w": 200, "energy_j": 8000, "guess": None,
    }  # fmt: skip
    text = cli("phases", log)
    assert "├idle" in text and "simulated" not in text.lower()
    assert ["40.0", "s", "40.0", "s", "A", "200.0", "W", "8.00", "kJ", "62.5%"] in map(
        str.split, text.splitlines()
    )


def test_the_mean_that_is_shown_is_over_time_where_the_rate_changes(cli, tmp_path):
    rows = [f"{tenth / 10},200" for tenth in range(100)] + [f"{10 + half / 2},100" for half in range(21)]
    (tmp_path / "log.csv").write_text("\n".join(["time_s,power_w", *rows]))
    assert "mean 149.75 W" in cli("phases", tmp_path / "log.csv")


def test_flags_name_the_columns_and_units(cli, tmp_path):
    (tmp_path / "log.csv").write_text("a,b\n" + "".join(f"{500 * i},2000\n" for i in range(10)))
    flags = ["--time-column=a", "--time-unit=ms", "--power-column=b", "--power-unit=mW", "--json"]
    (phase,) = cli("phases", tmp_path / "log.csv", *flags)["phases"]
    assert (phase["end_s"], phase["mean_w"]) == (5, 2)


def test_a_run_is_named_from_its_regions_even_at_equal_power(cli, tmp_path):
    result = cli("phases", write_run(tmp_path, turn=((COMPUTE, 6, 200), (MEMORY, 4, 200))), "--json")
    assert labels(result) == ["compute", "stream"] * 3
    assert [phase["start_s"] for phase in result["phases"]] == pytest.approx([0, 6, 10, 16, 20, 26])
    assert sum(phase["energy_j"] for phase in result["phases"]) == pytest.approx(6000)


def test_regions_that_alternate_faster_than_the_meter_share_a_phase():
    code = np.array([0, 1] * 10 + [2] * 5 + [3] + [2] * 4 + [3] * 6)
    sampled = SampledCode(code, ["b", "a", "c", "program"], 3, np.zeros(36, int))
    assert name_by_region(np.array([0, 21, 36]), sampled) == [
        Span(0, 20, "a + b", 1), Span(20, 30, "c", 1), Span(30, 36, "program", 1),
    ]  # fmt: skip


def test_a_function_with_two_callers_gets_two_names():
    assert short_names([("m", "a", "f"), ("m", "b", "f"), ("m", "g"), ("f",)]) == ["a > f", "b > f", "g", "f"]


def test_a_run_with_no_meter_says_so(cli, tmp_path):
    assert "no power samples" in cli("phases", write_run(tmp_path, metered=False))


def test_many_nodes_are_one_job_with_its_outliers(cli, tmp_path):
    write_run(tmp_path, nodes=16, turns=1, noise_w=2)
    write_node(tmp_path, "hot", turns=1, scale=1.3)
    write_node(tmp_path, "late", turns=1, turn=((COMPUTE, 2, 180), (MEMORY, 8, 180)))
    result = cli("phases", tmp_path, "--json")
    assert len(result["phases"]) == 36
    reasons = {outlier["node"]: outlier["reason"] for outlier in result["outliers"]}
    assert reasons.keys() == {"hot", "late"}
    assert reasons["hot"].startswith("draws 234 W") and reasons["late"].startswith("spends 20% of its time")
    assert {phase["node"] for phase in cli("phases", tmp_path, "--node", "hot", "--json")["phases"]} == {
        "hot"
    }


def test_simulated_and_awkward_names_reach_every_output_as_text(cli, tmp_path):
    run = write_run(tmp_path / "run", turn=((("main", AWKWARD), 6, 200), (MEMORY, 4, 150)), simulated=True)
    text = cli("phases", run, "--export", tmp_path / "p.csv", "--plot", tmp_path / "p.svg")
    assert "Simulated" in text and "=[bold]x$^$\\x1b[2J" in text and "\x1b" not in text
    assert max(map(len, text.splitlines()[1:])) <= 80
    assert pd.read_csv(tmp_path / "p.csv").loc[0, ["label", "simulated"]].tolist() == [
        "'=[bold]x$^$\\x1b[2J",
        True,
    ]
    assert "simulated power" in (tmp_path / "p.svg").read_text()


def test_short_phases_are_marked_with_letters_and_a_key(cli, tmp_path):
    text = cli("phases", write_run(tmp_path, turns=20, turn=((COMPUTE, 0.6, 200), (MEMORY, 0.4, 150))))
    assert "a compute  b stream" in text and "and 20 more" in text


def test_phases_shorter_than_a_column_are_named_together(cli, tmp_path):
    text = cli("phases", write_run(tmp_path, turns=150, turn=((COMPUTE, 0.6, 200), (MEMORY, 0.4, 150))))
    assert "├compute + stream" + "─" * 53 in text


def test_simulated_power_saved_as_csv_is_still_simulated(cli, tmp_path):
    run = write_run(tmp_path / "run", simulated=True)
    assert cli("phases", run / "power", "--json")["simulated"]
    pd.read_parquet(run / "power").assign(label="a").to_csv(tmp_path / "power.csv", index=False)
    assert cli("phases", tmp_path / "power.csv", "--where=domain=package-0", "--json")["simulated"]
    assert read_examples(
        [tmp_path / "power.csv"], api.LogOptions(where=("domain=package-0",)), print
    ).simulated


def test_a_node_with_no_reading_does_not_cost_the_others(cli, tmp_path):
    (tmp_path / "log.csv").write_text("t_s,node,watts\n0,a,5\n1,a,5\n0,b,\n1,b,\n")
    result = cli("phases", tmp_path / "log.csv", "--json")
    assert [(phase["node"], phase["energy_j"]) for phase in result["phases"]] == [("a", 10)]
    assert result["notices"] == ["No power samples from 1 of the nodes, such as b."]


def test_a_file_name_that_is_not_utf_8_still_names_its_node(cli, log):
    renamed = log.rename(log.with_name(os.fsdecode(b"m\xe9.csv")))
    assert cli("phases", renamed, "--json")["phases"][0]["node"] == "m\ufffd"


def test_an_array_of_words_is_refused():
    with pytest.raises(api.HpctuneError, match="must be numbers"):
        api.phases(["200 W", "210 W"])


def test_an_export_never_replaces_the_model(cli, log, tmp_path):
    (model := tmp_path / "m.json").touch()
    assert "also an input" in cli("phases", log, "--model", model, "--export", model, fails=True)


def test_several_gpus_are_series_until_they_are_summed(cli, tmp_path):
    rows = [f"{t},{gpu},{100 + 10 * gpu}\n" for t in range(30) for gpu in range(4)]
    (log := tmp_path / "log.csv").write_text("t_s,gpu,watts\n" + "".join(rows))
    assert "4 series; gpu=1 is the typical one" in cli("phases", log)
    (phase,) = cli("phases", log, "--sum", "--json")["phases"]
    assert (phase["node"], phase["end_s"], phase["mean_w"]) == ("log", 30, 460)


def test_a_long_run_is_averaged_down_and_keeps_its_phases_and_energy(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_ROWS", 20)
    run = write_run(tmp_path, turn=((COMPUTE, 6, 200), (MEMORY, 4, 150)))
    exact = cli("phases", run, "--json")
    monkeypatch.setattr(series, "MAX_TOTAL_SAMPLES", 60)
    averaged = cli("phases", run, "--json")
    assert (exact["traces"][0]["samples"], exact["notices"]) == (300, [])
    assert averaged["notices"] == ["The trace is long, so its power is averaged to a sample every 0.5 s."]
    assert [pytest.approx(phase) for phase in exact["phases"]] == averaged["phases"]


def test_an_unknown_phase_comes_with_the_nearest_kernel(cli, model_file, tmp_path):
    log = traces.write_log(tmp_path / "log.csv", traces.joined(["ramp"])[0])
    (nearest,) = labels(cli("phases", log, "--model", model_file, "--no-unknown", "--json"))
    text = cli("phases", log, "--model", model_file, "--export", tmp_path / "p.csv")
    assert f"unknown (nearest: {nearest})" in text
    assert pd.read_csv(tmp_path / "p.csv")[["label", "guess"]].to_numpy().tolist() == [["unknown", nearest]]


def test_exports_agree(cli, log, tmp_path):
    printed = cli("phases", log, "--json", "--export", tmp_path / "p.parquet", "--plot", tmp_path / "p.png")
    assert pd.read_parquet(tmp_path / "p.parquet")["energy_j"].tolist() == [2400, 8000, 2400]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert api.phases(log).to_dict() == printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--export", "LOG"], "also an input"),
        (["--export", "p.xlsx"], ".csv or .json or .parquet"),
        (["--plot", "nowhere/p.png"], "folder that exists"),
        (["--export", "p" * 300 + ".csv"], "cannot write"),
        (["--model", "LOG"], "not a phase model"),
        (["--model", "absent"], "cannot read absent"),
        (["--method", "best"], "default, paper"),
        (["--period", "1e308"], "--period must be from"),
        (["--node", "n9"], "no node 'n9'"),
    ],
)
def test_bad_options_get_one_line_and_lose_nothing(cli, log, flags, message):
    before = log.read_bytes()
    assert message in cli("phases", log, *[log if flag == "LOG" else flag for flag in flags], fails=True)
    assert log.read_bytes() == before


def test_a_model_names_a_log_by_either_method(cli, model_file, tmp_path):
    log = traces.write_log(tmp_path / "log.csv", traces.joined(["flat", "step", "flat"])[0])
    for method in "default", "paper":
        result = cli("phases", log, "--model", model_file, "--method", method, "--json")
        assert labels(result) == ["flat", "step", "flat"]
        assert bool(result["notices"]) == (method == "paper")
    assert "--method paper" in cli("phases", log, "--model", model_file, "--adjacent-only", fails=True)


def test_runs_train_a_model_that_names_another_from_its_power_alone(cli, tmp_path):
    runs = [tmp_path / name for name in ("slow", "middling", "fast")]
    for run, scale in zip(runs, (0.7, 0.85, 1), strict=True):
        write_node(run, run.name, turns=8, scale=scale, noise_w=2, simulated=True)
    trained = cli("train", *runs, "--out", tmp_path / "m", "--json")
    assert trained["labels"] == {"compute": 24, "stream": 24} and trained["simulated"]
    assert trained["held_out"]["accuracy"] > 0.8 and trained["notices"] == []
    watts = 0.92 * np.repeat([200, 150] * 3, [65, 42] * 3) + np.random.default_rng(0).normal(0, 2, 321)
    log = traces.write_log(tmp_path / "log.csv", watts, np.arange(321) / 10)
    result = cli("phases", log, "--model", tmp_path / "m", "--json")
    assert labels(result) == ["compute", "stream"] * 3
    assert result["notices"] == ["The model was trained on simulated power."]


def test_evaluate_draws_its_charts_beside_the_baseline(cli, tmp_path):
    labelled = traces.write_labelled(tmp_path / "set.csv", traces.example_set(6, ("flat", "step")))
    options = ["--method", "paper", "--trials", "4", "--folds", "2", "--join", "2"]
    result = api.evaluate(labelled, method="paper", trials=4, folds=2)
    assert (
        result["accuracy"] > 0.8 > result["length_baseline"]
        and result["trials"] == sum(result["histogram"]) == 4
    )
    text = cli("evaluate", labelled, *options)
    assert "Length-only baseline" in text and " 90-100% ████████████████████" in text
    assert max(map(len, text.splitlines())) <= 80


def test_training_tells_what_it_had_to_mend(tmp_path):
    rows = [f"{n},{'ab'[n % 2]},{t},{100 + 50 * (n % 2) + t % 3}" for n in range(8) for t in range(30)]
    (tmp_path / "set.csv").write_text("\n".join(["trace_id,label,t_s,watts", *rows, "0,a,30,-5"]))
    with pytest.warns(UserWarning, match="set.csv: Negative readings, taken as missing: 1"):
        api.train(tmp_path / "set.csv", method="paper")
