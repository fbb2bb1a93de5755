import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hpctune import api
from hpctune.phases.options import LabelOptions
from hpctune.store import phase_model
from hpctune.views.phases.files import load_model
from tests.support import traces

FORMATS = Path(__file__).parents[1] / "formats"
SAMPLE = FORMATS / "phase-model-3-default.npz"


def test_a_saved_model_gives_the_same_answer(model, model_file):
    watts, _ = traces.joined(["wave", "ramp", "step"])
    assert (
        load_model(model_file).label_resampled(watts, LabelOptions())[0]
        == model.label_resampled(watts, LabelOptions())[0]
    )


@pytest.mark.parametrize("sample", ["1-default", "1-paper", "2-default", "3-default"])
def test_each_format_opens_labels_and_keeps_its_traces(sample, tmp_path):
    api.load_model(FORMATS / f"phase-model-{sample}.npz").save(tmp_path / "m")
    (old_header, old), (header, new) = map(
        phase_model.read, [FORMATS / f"phase-model-{sample}.npz", tmp_path / "m"]
    )
    assert header.version == (1 if "paper" in sample else phase_model.VERSION)
    assert header.traces == old_header.traces and np.array_equal(new["watts"], old["watts"])
    model = api.load_model(tmp_path / "m")
    phases = api.phases(traces.joined(["flat", "step", "flat"])[0], model=model, unknown=False)
    assert model.labels == ["flat", "step"]
    assert phases.to_frame()["label"].tolist() == ["flat", "step", "flat"]


@pytest.mark.parametrize("release", ["fdb671b", "9f9fd2e"])
def test_a_model_of_an_earlier_release_finds_the_phases_that_it_found(release):
    folder = FORMATS.with_name("release") / release
    printed = json.loads((folder / "printed.json").read_text())["phases power.csv --model default.npz"]
    found = api.phases(folder / "power.csv", model=api.load_model(folder / "default.npz")).to_dict()
    assert [phase["label"] for phase in found["phases"]] == [phase["label"] for phase in printed["phases"]]
    for new, old in zip(found["phases"], printed["phases"], strict=True):
        assert new["start_s"] == pytest.approx(old["start_s"], abs=2)


def test_using_a_model_needs_no_scikit_learn():
    code = (
        "import sys; sys.modules['sklearn'] = None; from hpctune import api;"
        f"print(len(api.phases([200.0] * 60, model=api.load_model({str(SAMPLE)!r})).to_dict()['phases']))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"


def newer(arrays):
    header = json.loads(arrays["header"].tobytes()) | {
        "version": phase_model.VERSION + 1,
        "traces": "something new",
    }
    return {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (newer, "newer hpctune"),
        (lambda arrays: {"watts": np.array([{}], object)}, "damaged"),
        (lambda arrays: {"watts": arrays["watts"][:70]}, "damaged"),
        (lambda arrays: {"wholes.children": arrays["wholes.children"][::-1]}, "damaged"),
        (lambda arrays: {"transitions.hidden": arrays["transitions.hidden"][:3]}, "damaged"),
        (lambda arrays: {"nearest_runs.runs": arrays["nearest_runs.runs"] * np.nan}, "damaged"),
        (lambda arrays: {"nearest_runs.kernel": arrays["nearest_runs.kernel"] * 0}, "damaged"),
        (lambda arrays: {"held_out": arrays["held_out"][0]}, "damaged"),
        (lambda arrays: {"longest": np.array(0)}, "damaged"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(tmp_path, change, message):
    with np.load(SAMPLE) as archive:
        arrays = dict(archive)
    np.savez(tmp_path / "m.npz", **arrays | change(arrays))
    with pytest.raises(api.HpctuneError, match=message):
        api.load_model(tmp_path / "m.npz")


@pytest.mark.parametrize("size", [0, 100, 20_000])
def test_a_cut_file_is_refused(tmp_path, size):
    (tmp_path / "m").write_bytes(SAMPLE.read_bytes()[:size])
    with pytest.raises(api.HpctuneError, match="not a phase model"):
        api.load_model(tmp_path / "m")


def test_a_file_that_unpacks_too_far_is_refused(monkeypatch):
    monkeypatch.setattr(phase_model, "MAX_BYTES", SAMPLE.stat().st_size)
    with pytest.raises(api.HpctuneError, match="too large"):
        api.load_model(SAMPLE)


def test_saving_keeps_a_link_and_the_rights_of_its_file(tmp_path):
    kept, link = tmp_path / "kept.npz", tmp_path / "link.npz"
    kept.touch(0o600)
    link.symlink_to(kept)
    api.load_model(SAMPLE).save(link)
    assert link.is_symlink() and kept.stat().st_mode & 0o777 == 0o600
    assert api.load_model(kept).labels == ["flat", "step"]
