from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hpctune.model.errors import HpctuneError
from hpctune.model.settings import Setting
from hpctune.store import learned
from hpctune.store.learned_records import Learned, QMap
from tests.support.tuning import region, run

SAMPLES = Path(__file__).parents[1] / "formats"


def maps(*names, core_mhz=1800):
    return Learned(q_maps=[QMap(("main", name), 0, Setting(), Setting(core_mhz), []) for name in names])


@pytest.mark.parametrize("policy", ["guarded", "paper"])
def test_a_policys_export_comes_back_only_for_the_same_build_and_cpu(policy):
    exported = run(region(1), options={"name": policy}, windows=30).learned
    learned.save("build", "cpu", "app", exported)

    assert learned.load("build", "cpu") == exported
    assert learned.load("rebuilt", "cpu") is learned.load("build", "../other") is None


def test_regions_that_a_run_did_not_meet_are_kept():
    learned.save("build", "cpu", "app", maps("a", "b"))
    learned.save("build", "cpu", "app\udcff", maps("b", core_mhz=1200))
    learned.save("build", "cpu", "app", None)

    assert [s.core_mhz for s in learned.load("build", "cpu").chosen_settings().values()] == [1800, 1200]


def test_jobs_that_save_at_once_leave_one_whole_file():
    def save_and_load(number):
        learned.save("build", "cpu", "app", maps(*map(str, range(200)), core_mhz=1000 + number))
        return {setting.core_mhz for setting in learned.load("build", "cpu").chosen_settings().values()}

    with ThreadPoolExecutor(8) as jobs:
        assert all(len(clocks) == 1 for clocks in jobs.map(save_and_load, range(64)))
    assert list(learned.folder().iterdir()) == [learned.file_for("build", "cpu")]


def test_a_damaged_file_is_replaced_but_a_newer_one_is_left_alone():
    path = learned.file_for("build", "cpu")
    path.parent.mkdir(parents=True)
    path.write_bytes(b"\xff{")
    with pytest.raises(HpctuneError, match="forget"):
        learned.load("build", "cpu")
    learned.save("build", "cpu", "app", maps("a"))
    assert learned.load("build", "cpu") == maps("a")

    path.write_text('{"version": 2}')
    with pytest.raises(HpctuneError, match="newer"):
        learned.save("build", "cpu", "app", maps("a"))
    assert path.read_text() == '{"version": 2}'


def test_the_samples_of_version_1_open_and_are_of_use():
    stored = learned.read_file(SAMPLES / "learned-v1.json").learned

    assert stored.q_maps[0].path == ("main", "solve")
    assert (
        run(region(1), stored=stored, windows=20).saving_percent > run(region(1), windows=20).saving_percent
    )
    assert learned.read_tuning_model(SAMPLES / "tuning-model-v1.json") == {
        ("main", "solve"): (1500, 2100),
        ("main", "assemble"): (None, 1200),
    }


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
        learned.read_tuning_model(tmp_path / "model.json")
