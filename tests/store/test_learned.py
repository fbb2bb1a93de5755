import json
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from hpctune.model.errors import HpctuneError
from hpctune.model.settings import FIRST_AXES, Setting
from hpctune.store import learned
from hpctune.store.learned import merging
from hpctune.store.learned.records import Case, QMap, RegionMemory, StoredEvidence
from tests.support.memories import memory, run_of

SAMPLES = Path(__file__).parents[1] / "formats"


def maps(*names, core_mhz=1800, case="input 1"):
    return Case(
        case, q_maps=[QMap(("main", name), 0, Setting(), Setting(core=core_mhz), []) for name in names]
    )


def core_clocks():
    (case,) = learned.load("build", "cpu")
    return {path[-1]: setting["core"] for path, setting in case.chosen_settings().items()}


def test_a_case_comes_back_only_for_the_same_build_and_cpu():
    evidence, setting = StoredEvidence([4.0], [0.5]), Setting(core=1800, gpu=900)
    memory = RegionMemory(("main",), setting, (-1.0, 5.0), "visit", [setting], evidence, evidence)
    learned.save("build", "cpu", "app", Case("a", memories=[memory]))

    assert learned.load("build", "cpu")[0].memories == [memory]
    assert learned.load("rebuilt", "cpu") == learned.load("build", "../other") == []


def test_each_case_keeps_its_own_settings_and_the_longest_unused_goes_first(monkeypatch):
    monkeypatch.setattr(merging, "MAX_CASES", 2)
    for case, core_mhz in ("large", 1200), ("small", 2400), ("large", 1300), ("third", 2000):
        learned.save("build", "cpu", "app", maps("a", core_mhz=core_mhz, case=case))

    kept = {case.name: case.q_maps[0].chosen["core"] for case in learned.load("build", "cpu")}
    assert kept == {"large": 1300, "third": 2000}


def test_the_maps_unused_for_longest_go_first(monkeypatch):
    monkeypatch.setattr(merging, "MAX_MAPS", 2)
    for name in "abac":
        learned.save("build", "cpu", "app", maps(name))
    assert core_clocks().keys() == {"a", "c"}


def test_regions_that_a_run_did_not_meet_are_kept():
    learned.save("build", "cpu", "app", maps("a", "b"))
    learned.save("build", "cpu", "app\udcff", maps("b", core_mhz=1200))
    learned.save("build", "cpu", "app", maps())

    assert core_clocks() == {"a": 1800, "b": 1200}


def test_a_damaged_file_is_replaced_but_a_newer_one_is_left_alone():
    path = learned.file_for("build", "cpu")
    path.parent.mkdir(parents=True)
    path.write_bytes(b"\xff{")
    with pytest.raises(HpctuneError, match="forget"):
        learned.load("build", "cpu")
    learned.save("build", "cpu", "app", maps("a"))
    assert core_clocks() == {"a": 1800}

    path.write_text('{"version": 4}')
    with pytest.raises(HpctuneError, match="newer"):
        learned.save("build", "cpu", "app", maps("a"))
    assert path.read_text() == '{"version": 4}'


def test_the_sample_of_version_3_opens():
    (case,) = learned.read_file(SAMPLES / "learned-v3.json").cases
    assert (case.runs, case.runtime_s, [memory.seconds for memory in case.memories]) == (2, 90, [20, 60])
    assert case.chosen_settings() == {("main", "solve"): Setting(core=1500)}


def test_the_sample_of_version_2_opens():
    (case,) = learned.read_file(SAMPLES / "learned-v2.json").cases
    assert (case.name, case.runs, case.memories[0].time.pull) == ("big", 2, [8.0, 12.0])
    assert case.chosen_settings() == {("main", "solve"): Setting(core=1500, uncore=2100, gpu=900)}


def test_the_samples_of_version_1_open():
    old = json.loads((SAMPLES / "learned-v1.json").read_text())["learned"]["memories"][0]
    (case,) = learned.read_file(SAMPLES / "learned-v1.json").cases

    assert case.q_maps[0].path == ("main", "solve")
    time, count = case.memories[0].time, len(old["evidence"])
    covariance = np.linalg.inv(np.reshape(time.precision, (count, count)))
    assert covariance @ time.pull == pytest.approx([row[1] for row in old["evidence"]])
    assert covariance.diagonal() - old["shared_variances"][0] == pytest.approx(
        [row[2] for row in old["evidence"]]
    )
    assert learned.read_tuning_model(SAMPLES / "tuning-model-v1.json", FIRST_AXES) == {
        ("main", "solve"): Setting(core=1500, uncore=2100),
        ("main", "assemble"): Setting(uncore=1200),
    }


def test_a_tuning_model_may_spell_its_numbers_with_a_point(tmp_path):
    (tmp_path / "model.json").write_text('{"version": 1.0, "regions": [{"path": ["f"], "core_mhz": 1500.0}]}')
    assert learned.read_tuning_model(tmp_path / "model.json", FIRST_AXES) == {("f",): Setting(core=1500)}


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"regions": [{"path": ["f"], "core_mhz": 2400000}]}', "core_mhz"),
        ('{"regions": [{"path": ["f"], "core_ghz": 2}]}', "core_ghz"),
        ('{"version": 2, "regions": 1}', "newer"),
        ('{"x": ' + "[" * 100_000, "cannot read"),
    ],
    ids=["kHz", "unknown key", "newer", "nested"],
)
def test_a_wrong_tuning_model_is_refused_with_the_cause(tmp_path, text, named):
    (tmp_path / "model.json").write_text(text)

    with pytest.raises(HpctuneError, match=named):
        learned.read_tuning_model(tmp_path / "model.json", FIRST_AXES)


def test_what_the_site_has_published_is_added_to_the_users_own(tmp_path):
    sample = Path(__file__).parents[1] / "formats/learned-v2.json"
    (published := tmp_path / learned.file_for("b", "m").name).write_bytes(sample.read_bytes())
    case = learned.load_with_the_sites("b", "m", str(tmp_path))[0]
    assert (case.runs, bool(case.memories or case.q_maps)) == (0, True)
    learned.save("b", "m", "app", replace(case, runs=1))
    cases = learned.load_with_the_sites("b", "m", str(tmp_path))
    assert [each.runs for each in cases if each.name == case.name] == [1]
    assert cases[0].memories[0].time.pull == pytest.approx([1.95 * 8, 1.95 * 12])
    assert published.read_bytes() == sample.read_bytes()


def test_a_job_starts_from_its_scripts_cases_only_if_the_script_ran_its_command():
    def loaded(command):
        return [case.name for case in learned.load_for_command(["app", "script"], command, "cpu", "")]

    learned.save("script", "cpu", "bash job.sh", run_of(memory(), name="of the script", commands=["a"]))
    assert loaded("a") == loaded("new") == ["of the script"]
    learned.save("app", "cpu", "app", run_of(memory(), name="of the program", commands=["b"]))
    assert loaded("a") == ["of the script"]
    assert loaded("b") == loaded("new") == ["of the program"]
