import json

import pytest

from hpctune.cli.app import main
from hpctune.model.settings import Setting
from hpctune.store import learned
from hpctune.store.learned_records import Learned, QMap

REGION = ("main", "[red]solve\x1b")


@pytest.fixture
def call(capsys):
    for build_id, program in (("1", "/opt/lmp"), ("2", "gmx"), ("3", "gmx")):
        q_map = QMap(REGION, 0, Setting(), Setting(1800, 2100), [])
        learned.save(build_id, "Xeon", program, Learned(q_maps=[q_map]))

    def call(*arguments):
        return main(["learned", *arguments]), *capsys.readouterr()

    return call


def test_listing_shows_each_regions_setting(call):
    (lmp,) = json.loads(call("list", "lmp", "--json")[1])["programs"]

    assert lmp["regions"] == [{"path": list(REGION), "core_mhz": 1800, "uncore_mhz": 2100}]
    assert call()[1].count("main > [red]solve\\x1b  1.8/2.1") == 3


def test_a_damaged_file_is_listed_with_the_way_to_forget_it(call):
    path = learned.file_for("2", "Xeon")
    path.write_text("{")

    assert f"hpctune learned forget {path.stem}" in call()[1]
    assert json.loads(call("forget", path.stem, "--json")[1]) == {"forgotten": [path.stem]}


def test_forgetting_takes_only_what_is_named(call, monkeypatch):
    monkeypatch.setenv("HPCTUNE_ALL", "1")  # meant for `phases`
    assert call("forget")[0] == call("forget", "namd")[0] == 2
    call("forget", "gmx")
    assert [p["program"] for p in json.loads(call("--json")[1])["programs"]] == ["/opt/lmp"]
    call("forget", "--all")
    assert "Nothing is learned" in call()[1]


def test_an_export_is_a_tuning_model(call, tmp_path):
    assert "--tuning-model" in call("export", "lmp", str(tmp_path / "model.json"))[1]
    assert learned.read_tuning_model(tmp_path / "model.json") == {REGION: (1800, 2100)}
    assert "several builds" in call("export", "gmx", str(tmp_path / "other.json"))[2]
