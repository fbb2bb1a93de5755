import json

import pytest

from hpctune.cli.app import main
from hpctune.model.settings import FIRST_AXES, Setting
from hpctune.simulation.virtual.handle import VirtualNode
from hpctune.store import learned
from hpctune.store.learned.records import Case, QMap, RegionMemory, StoredEvidence

REGION = ("main", "[red]solve\x1b")


@pytest.fixture
def call(capsys):
    for build_id, program in (("1", "/opt/lmp"), ("2", "gmx"), ("3", "gmx")):
        q_map = QMap(REGION, 0, Setting(), Setting(core=1800, uncore=2100), [])
        learned.save(build_id, "Xeon", program, Case("input 1", q_maps=[q_map], runs=1))

    def call(*arguments):
        return main(["learned", *arguments]), *capsys.readouterr()

    return call


def test_listing_shows_each_regions_setting(call):
    (lmp,) = json.loads(call("list", "lmp", "--json")[1])["programs"]

    assert lmp["regions"] == [{"path": list(REGION), "core_mhz": 1800, "uncore_mhz": 2100}]
    assert call()[1].count("main > [red]solve\\x1b: core 1.8, uncore 2.1 GHz") == 3


def test_a_damaged_file_is_listed_with_the_way_to_forget_it(call):
    path = learned.file_for("2", "Xeon")
    path.write_text("{")

    assert f"hpctune learned forget {path.stem}" in call()[1]
    assert json.loads(call("forget", path.stem, "--json")[1])["forgotten"] == [path.stem]


def test_forgetting_takes_only_what_is_named(call, monkeypatch):
    monkeypatch.setenv("HPCTUNE_ALL", "1")  # meant for `phases`
    assert call("forget")[0] == call("forget", "namd")[0] == 2
    call("forget", "gmx")
    assert [p["program"] for p in json.loads(call("--json")[1])["programs"]] == ["/opt/lmp"]
    call("forget", "--all")
    assert "Nothing is learned" in call()[1]


def save_big_case(cpu_model="Xeon"):
    nothing = StoredEvidence([], [])
    memory = RegionMemory(REGION, Setting(core=1200), (0, 0), "visit", [], nothing, nothing)
    case = Case("big", True, [memory], runs=1, saved_j=1000.0)
    learned.save("1", cpu_model, "/opt/lmp", case)


def test_each_case_has_its_runs_and_savings(call):
    for _ in range(3):
        save_big_case()
    (lmp,) = json.loads(call("list", "lmp", "--json")[1])["programs"]
    assert [(c["name"], c["runs"], c["saved_j"]) for c in lmp["cases"]] == [
        ("big", 3, 3000),
        ("input 1", 1, 0),
    ]
    text = call("--case", "big")[1]
    assert "3 runs" in text and "saved 3.00 kJ so far\n" in text
    assert "input 1" not in text
    save_big_case(VirtualNode.cpu_model)
    assert "saved 1.00 kJ so far (simulated)" in call()[1]


def test_of_several_cases_one_must_be_named(call, tmp_path):
    save_big_case()
    export = "export", "lmp", str(tmp_path / "model.json"), "--json"
    assert "give --case with one of 'input 1', 'big'" in call(*export)[2]
    assert "no case 'bog'" in call(*export, "--case", "bog")[2]
    assert json.loads(call(*export, "--case", "input 1")[1])["regions"][0]["core_mhz"] == 1800

    assert call("forget", "lmp", "--case", "bog")[0] == 2
    call("forget", "lmp", "--case", "input 1")
    assert json.loads(call(*export)[1])["regions"][0]["core_mhz"] == 1200


def test_an_export_is_a_tuning_model(call, tmp_path):
    assert "--tuning-model" in call("export", "lmp", str(tmp_path / "model.json"))[1]
    assert learned.read_tuning_model(tmp_path / "model.json", FIRST_AXES) == {
        REGION: Setting(core=1800, uncore=2100)
    }
    assert "several builds" in call("export", "gmx", str(tmp_path / "other.json"))[2]


@pytest.mark.parametrize(
    "arguments",
    [
        ("forget", ""),
        ("forget", "build/"),
        ("forget", "lmp", "--case", ""),
        ("--case", "big", "forget", "lmp"),
    ],
)
def test_an_empty_or_misplaced_name_forgets_nothing(call, arguments):
    save_big_case()
    before = call("--json")
    assert call(*arguments)[0] == 2
    assert call("--json") == before
