import csv
import io
import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.analysis.usage import spilling
from hpctune.cli.app import main
from hpctune.store import ledger, ledger_reader
from hpctune.store.ledger import LedgerLine
from tests.support import runs

NOON = time.mktime((2026, 11, 15, 12, 0, 0, 0, 0, -1))


def line(job, node="n1", day=0, **fields):
    usual = {"cluster": "c", "uid": 1, "user": "ada", "energy_j": 3.6e6, "covers": "node"}
    end = NOON + 86400 * day
    return LedgerLine(job=job, node=node, start_unix_s=end - 60, end_unix_s=end, **usual | fields)


@pytest.fixture
def month(tmp_path):
    claim = {"claimed_program": "lmp", "claimed_tuned_s": 50.0, "claimed_saved_j": 4e5}
    claim |= {"claimed_saved_low_j": 3e5, "claimed_saved_high_j": 5e5}
    for each in (
        line(1, name="run.sh", **claim),
        line(1, "n2", **claim),
        line(2, day=1, name="=cmd|[red]x", user="bo", uid=2, energy_j=1.8e7),
        line(2, "n2", day=1, user="bo", uid=2, shared=True),
        line(3, day=20, name="late", energy_j=None),
    ):
        ledger.append(tmp_path, each, is_open=True)
    return tmp_path


def usage(capsys, *words):
    assert main(["usage", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def brief(groups):
    return [(group["key"], group["jobs"], group["energy_j"]) for group in groups]


def test_a_ledger_is_summed_by_job_and_not_by_line(month, capsys):
    found = usage(capsys, month, "--price-per-kwh", 0.5)
    assert brief(found["groups"]) == [("bo", 1, 2.16e7), ("ada", 2, 7.2e6)]
    assert [group["saved_j"] for group in found["groups"]] == [None, {"value": 8e5, "low": 6e5, "high": 1e6}]
    assert [found["total"][key] for key in ("cost", "unmeasured_jobs", "estimated_j")] == [4, 1, 3.6e6]
    assert brief(found["untuned"]) == [("=cmd|[red]x", 1, 2.16e7)]
    assert [g["key"] for g in usage(capsys, month, "--by", "Program")["groups"]] == [
        "=cmd|[red]x",
        "lmp",
        "late",
    ]


def slowed(percent, hours=1.0, bound=5.0):
    return {
        "claimed_tuned_s": 1.0,
        "claimed_slowdown_percent": percent,
        "claimed_runtime_s": 3600 * hours,
        "claimed_bound_percent": bound,
    }


SLOWDOWN_KEYS = ("mean_slowdown_percent", "worst_slowdown_percent", "jobs_over_bound", "node_hours_lost")


@pytest.fixture
def slow_month(tmp_path):
    for each in (
        line(1, **slowed(20.0, hours=1.2)),
        line(1, "n2", **slowed(20.0, hours=1.2), partial=True),
        line(2, **slowed(5.04, hours=2.4), array_task="9_1"),
        line(2, "n2"),
        line(3, day=20, user="bo", uid=2),
    ):
        ledger.append(tmp_path, each, is_open=True)
    return tmp_path


def test_slowdowns_and_broken_bounds_show_in_every_output(slow_month, capsys):
    found = usage(capsys, slow_month)
    ada, bo = ([group[key] for key in SLOWDOWN_KEYS] for group in found["groups"])
    assert ada == [12.52, 20, 1, pytest.approx(0.4 + 2.4 - 2.4 / 1.0504)] and bo == [None, None, 0, None]
    assert [found["total"][key] for key in (*SLOWDOWN_KEYS, "partial_jobs")] == [*ada, 1]
    main(["usage", str(slow_month), "--csv"])
    row = next(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [float(row[key]) for key in SLOWDOWN_KEYS] == ada
    main(["usage", str(slow_month)])
    shown = [text.split() for text in capsys.readouterr().out.splitlines()]
    assert ["ada", "12.5%", "20.0%", "1", "0.52"] in shown and ["ada", "2", "2", ">4.00", "kWh", "-"] in [
        words[:6] for words in shown
    ]


@pytest.mark.parametrize(
    ("by", "groups"),
    [
        ("job", [("1", 1, 7.2e6), ("2", 1, 7.2e6), ("3", 1, 3.6e6)]),
        ("node", [("n1", 3, 1.08e7), ("n2", 2, 7.2e6)]),
        ("month", [("2026-11", 2, 1.44e7), ("2026-12", 1, 3.6e6)]),
        ("Node, month", [("n1,2026-11", 2, 7.2e6), ("n2,2026-11", 2, 7.2e6), ("n1,2026-12", 1, 3.6e6)]),
    ],
)
def test_jobs_are_grouped_by_any_keys_and_count_once_in_the_total(slow_month, capsys, by, groups):
    found = usage(capsys, slow_month, "--by", by)
    assert (brief(found["groups"]), found["total"]["jobs"]) == (groups, 3)


def test_a_ledger_of_version_1_shows_its_slowdowns_beside_newer_lines(slow_month, capsys):
    cells = ledger.encode(line(7, user="old", **slowed(14.0))).split(b"\t")
    (slow_month / "2026-11/c+n1.v1.tsv").write_bytes(b"\t".join([*cells[:22], cells[-1]]))
    old = next(group for group in usage(capsys, slow_month)["groups"] if group["key"] == "old")
    assert [old[key] for key in (*SLOWDOWN_KEYS, "jobs_without_bound")] == [
        *(14, 14, 0, pytest.approx((60 - 60 / 1.14) / 3600), 1)
    ]


@pytest.mark.parametrize(("job", "bound_kept"), [("1", False), ("9_1", True), ("9", True)])
def test_one_job_is_reported_from_the_ledger(slow_month, capsys, monkeypatch, job, bound_kept):
    Path(os.environ["HPCTUNE_SITE_CONFIG"]).write_text(f"[site]\nledger = '{slow_month}'")
    monkeypatch.chdir(slow_month)
    monkeypatch.setenv("PATH", "")  # so that no sacct is asked
    assert main(["report", job, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["energy_j"], found["node_count"], found["bound_kept"]) == (7.2e6, 2, bound_kept)
    assert main(["report", job]) == 0 and "site's ledger" in capsys.readouterr().out
    assert main(["report", "8"]) == 2 and "no run folder of job 8" in capsys.readouterr().err


@pytest.mark.parametrize("by", ["job", "program,day"])
def test_sums_that_spill_to_disk_equal_those_in_memory(tmp_path, capsys, monkeypatch, by):
    luck = random.Random(1)
    for node in range(4):
        lines = (
            line(job, f"n{node}", luck.randrange(2), name=f"case-{job}" if node == job % 4 else "")
            for job in luck.sample(range(200), 150)
        )
        with (tmp_path / f"c+n{node}.v2.tsv").open("wb") as file:
            for each in lines:
                each.energy_j, each.claimed_tuned_s = float(luck.randrange(9)), float(each.job % 3)
                file.write(ledger.encode(each))
    in_memory = usage(capsys, tmp_path, "--by", by)
    monkeypatch.setattr(ledger_reader, "BATCH_BYTES", 2000)
    for name, value in {"MAX_ROWS": 30, "BUCKET_BITS": 2, "MERGE_ROWS": 7}.items():
        monkeypatch.setattr(spilling, name, value)
    assert usage(capsys, tmp_path, "--by", by) == in_memory and len(in_memory["groups"]) > 150


@pytest.mark.parametrize(
    "until", ["2026-11", "Nov 2026", "16.11.2026", "2026/11/16", "11/16/2026", "20261116"]
)
def test_a_span_is_understood_as_people_type_it(month, capsys, until):
    found = usage(capsys, month, "--by", "day", "--since", "2026-11-16", "--until", until)
    assert brief(found["groups"]) == [("2026-11-16", 1, 2.16e7)]


@pytest.mark.parametrize(
    "words",
    [
        "--since 01/02/2026",
        "--since soon",
        "--since 7",
        "--by colour",
        "--since 2027 --until 2026",
        "missing",
    ],
)
def test_what_is_unclear_gets_one_line(month, capsys, words):
    assert main(["usage", str(month), *words.split()]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_users_text_stays_text_and_an_empty_span_is_no_error(month, capsys):
    assert main(["usage", str(month), "--by", "program", "--csv"]) == 0
    assert next(csv.DictReader(io.StringIO(capsys.readouterr().out)))["program"] == "'=cmd|[red]x"
    assert main(["usage", str(month)]) == 0
    shown = capsys.readouterr().out
    assert "=cmd|[red]x" in shown and "own claims" in shown and max(map(len, shown.splitlines())) <= 80
    assert usage(capsys, month, "--since", "2030")["groups"] == []


@given(st.text(max_size=200), st.integers(0, 200), st.binary(max_size=30))
def test_any_name_fits_on_a_line_and_any_tear_costs_only_that_line(tmp_path_factory, name, cut, garbage):
    whole = ledger.encode(line(1, name=name))
    torn = whole[: min(cut, len(whole) - 2)] + garbage.translate(None, b"\n\r.")
    (path := tmp_path_factory.mktemp("ledger") / "c+n1.v2.tsv").write_bytes(whole + torn + b"\n" + whole)
    table, skipped = ledger_reader.read_lines([path], ["job", "energy_j"])
    assert (table["energy_j"].to_pylist(), skipped) == ([3.6e6] * 2, int(bool(torn)))


def test_a_ledger_that_a_spreadsheet_has_saved_is_refused(month, capsys):
    for path in month.rglob("*.tsv"):
        path.write_text(path.read_text().replace("\t", ";"))
    assert main(["usage", str(month)]) != 0
    assert "re-saved" in capsys.readouterr().err


def test_the_stored_sample_opens_and_a_newer_one_is_refused(tmp_path, capsys):
    shutil.copytree(Path(__file__).parents[1] / "formats/ledger-1", tmp_path, dirs_exist_ok=True)
    assert brief(usage(capsys, tmp_path)["groups"]) == [("ada", 1, 3.6e6)]
    (tmp_path / "2026-11/c+n9.v99.tsv").touch()
    assert main(["usage", str(tmp_path)]) == 2 and "newer" in capsys.readouterr().err


def test_run_folders_count_each_joule_and_job_once_and_simulated_ones_only_if_asked(tmp_path, capsys):
    def write(name, **fields):
        runs.write_run(tmp_path / name, user="ada", job_id="42", **fields)

    write("a/first")
    write("a/b/beside", run_id="42.1")
    write("modelled", run_id="43.0", simulated=True)
    shutil.copytree(tmp_path / "a/first", tmp_path / "copy")
    found = usage(capsys, tmp_path, tmp_path / "a")
    assert (brief(found["groups"]), found["simulated_left_out"]) == ([("ada", 1, pytest.approx(5400))], 1)
    both = usage(capsys, tmp_path, "--simulated")
    assert (both["simulated"], both["total"]["energy_j"]) == (True, pytest.approx(10800))


def test_a_total_that_is_less_than_its_rows_says_why(tmp_path, capsys):
    folders = [str(runs.write_run(tmp_path / name, turns=1, run_id=name)) for name in ("1.0", "2.0")]
    assert main(["report", *folders]) == 0
    assert "on one node counts once" in " ".join(capsys.readouterr().out.split())
