import csv
import io
import json
import shutil
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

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
    (path := tmp_path_factory.mktemp("ledger") / "c+n1.v1.tsv").write_bytes(whole + torn + b"\n" + whole)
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
    (tmp_path / "2026-11/c+n9.v2.tsv").touch()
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
