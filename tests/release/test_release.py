"""What earlier releases offered and stored still works. `write_files.py` made the folder of each."""

import json
import os
import shutil
from pathlib import Path

import pytest

from hpctune.store import codec, step_series
from hpctune.store.journal import boot_id
from tests.release import surface
from tests.support import fake_node
from tests.support.jobs import as_json, run

RELEASES = [Path(__file__).with_name(name) for name in ("fdb671b", "9f9fd2e")]
PRINTED = {release: json.loads((release / "printed.json").read_text()) for release in RELEASES}
# The changelog gives the upgrade step for each.
REMOVED_FLAGS = {"--ptrace-probes", "--no-ptrace-probes"}
REMOVED_KEYS = {"potential", "expected_saving_percent", "why"}
NEW_DEFAULTS = {("hpctune.api.evaluate", "trials"), ("hpctune.api.evaluate", "folds")}
# Sentences for people may be reworded. They must stay text, or null where that was allowed.
SENTENCES = {"next", "notices", "cautions", "reason", "energy_covers", "meter"}
# Forecasts are worked out when a file is read, by a method that may improve.
FORECASTS = {"needs_s"}
# These depend on the machine, or on a method that may improve: only their keys and kinds are promised.
# A default phase model is trained again from its stored traces, and tests/phases checks its labels.
SHAPE_ONLY = ("simulate", "doctor", "restore", "phases power.csv --model default.npz", "phases runs")
SITE_KEYS = """[site]
min_core_mhz = 1000
min_uncore_mhz = 1000
max_slowdown = 10
constraint = "hpctune"
lend_energy = true
lend_msr_safe = true
allow_perf_events = true
drain_on_failed_restore = true
node_cpus = 64
exclusive_partitions = ["batch"]
peer_interface = "lo"
peer_ports = [60000, 60100]
"""
RUN_OPTIONS = {
    "policy": "paper",
    "max-slowdown": 3,
    "objective": "edp",
    "restart": "reuse",
    "sampler": "auto",
    "sample-rate": 20,
    "power-rate": 5,
    "power-offset": 33,
    "core-mhz": 2000,
    "uncore-mhz": 2000,
    "alpha": 0.2,
    "gamma": 0.2,
    "epsilon": 0.2,
    "seed": 1,
    "virtual-profile": "a=1",
    "out": "named",
}


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    folder = shutil.copytree(release, tmp_path / "release")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    return folder


def assert_holds(old, new, where, exactly):
    if isinstance(old, dict):
        # A clock that the node did not offer was listed as null, and now has no key.
        old = {key: value for key, value in old.items() if key in new or not key.endswith("_mhz") or value}
        assert old.keys() - REMOVED_KEYS <= new.keys(), where
        for key in old.keys() - SENTENCES - REMOVED_KEYS:
            assert_holds(old[key], new[key], f"{where}/{key}", exactly and key not in FORECASTS)
        for key in old.keys() & SENTENCES:
            assert isinstance(new[key], list if isinstance(old[key], list) else str | None), where
    elif isinstance(old, list):
        assert isinstance(new, list) and (len(new) == len(old) or not exactly), where
        for index, pair in enumerate(zip(old, new, strict=False)):
            assert_holds(*pair, f"{where}/{index}", exactly)
    elif exactly:
        assert new == (pytest.approx(old, rel=1e-6, abs=1e-6) if isinstance(old, float) else old), where
    else:
        assert None in (old, new) or isinstance(new, int | float if isinstance(old, float) else type(old)), (
            where
        )


@pytest.mark.parametrize(
    ("release", "line"),
    [(release, line) for release in RELEASES for line in PRINTED[release]],
    ids=lambda value: getattr(value, "name", value),
)
def test_stored_files_print_what_they_printed(release, stored, line):
    printed = as_json(*(word.replace("rugged_1", "rugged 1") for word in line.split()))
    assert_holds(PRINTED[release][line], printed, line, exactly=not line.startswith(SHAPE_ONLY))


def test_a_stored_run_is_cut_into_the_same_phases(release, stored):
    """What was unknown may now have a name, and the sums by label come from the regions' own records."""
    old, new = PRINTED[release]["phases runs/monitor"], as_json("phases", "runs/monitor")
    unnamed = {"label", "confidence"}
    phases = [{k: v for k, v in p.items() if p["confidence"] or k not in unnamed} for p in old["phases"]]
    assert_holds([phases, old["traces"]], [new["phases"], new["traces"]], "phases", True)


def test_stored_runs_show_in_the_terminal_and_on_a_page(stored):
    for folder in ("runs/guarded", "runs/two-nodes", "runs/monitor"):
        result = run("hpctune", "report", folder, "--html", "page.html")
        assert result.returncode == 0, result.stderr
        assert "memory_bound" in result.stdout and "memory_bound" in Path("page.html").read_text()


def test_stored_maps_export_the_same_model(stored):
    as_json("learned", "export", "two_regions", "again.json")
    assert_holds(
        *(json.loads(Path(name).read_text()) for name in ("tuning-model.json", "again.json")), "", True
    )


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_stored_steps_open_whole(stored):
    (path,) = stored.glob("state/hpctune/learned/steps/*")
    steps = [json.loads(codec.encode(step)) for step in step_series.load("two_regions small")]
    assert_holds([json.loads(line) for line in path.read_text().split("\n") if line], steps, "steps", True)


@pytest.mark.parametrize("release", RELEASES[:1], ids=lambda release: release.name)  # Both wrote version 1.
def test_a_stored_tuning_model_is_applied(stored):
    model = json.loads(Path("tuning-model.json").read_text())
    wanted = model["regions"][0] | {"path": ["job.py", "work"]}
    Path("tuning-model.json").write_text(json.dumps(model | {"regions": [wanted]}))
    Path("job.py").write_text(
        "import time\ndef work():\n  while time.process_time() < 4: sum(range(9999))\nwork()\n"
    )
    flags = "--virtual-node --policy static --tuning-model tuning-model.json --out new"
    assert run("hpctune", "run", *flags.split(), "--", "python", "job.py").returncode == 0
    (region,) = as_json("report", "new")["regions"]
    assert {key: region[key] for key in wanted} == wanted


def test_commands_keep_their_flags(release):
    now = surface.commands()
    for name, old in json.loads((release / "surface.json").read_text())["commands"].items():
        assert set(old["options"]) - REMOVED_FLAGS <= set(now[name]["options"]), name
        assert now[name]["required"] <= old["required"], name


def test_functions_keep_their_parameters(release):
    now = surface.functions()
    for name, old in json.loads((release / "surface.json").read_text())["functions"].items():
        positional = [each for each in old if each[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        kept = [each for each in old if (name, each[0]) not in NEW_DEFAULTS]
        assert all(each in now[name] for each in kept), name
        assert {each[0] for each in old} <= {each[0] for each in now[name]}, name
        assert all(
            default is not None for _, _, default in (each for each in now[name] if each not in old)
        ), name


@pytest.mark.parametrize("source", ["flags", "variables", "user's file", "site's file"])
def test_run_takes_its_options_from_every_place(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = "[run]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in RUN_OPTIONS.items())
    user_file = Path(os.environ["XDG_CONFIG_HOME"], "hpctune/config.toml")
    user_file.parent.mkdir()
    user_file.write_text(table * (source == "user's file"))
    Path(os.environ["HPCTUNE_SITE_CONFIG"]).write_text(SITE_KEYS + table * (source == "site's file"))
    for key, value in RUN_OPTIONS.items() if source == "variables" else ():
        monkeypatch.setenv("HPCTUNE_" + key.upper().replace("-", "_"), str(value))
    flags = [f"--{key}={value}" for key, value in RUN_OPTIONS.items() if source == "flags"]
    result = run("hpctune", "run", "--virtual-node", *flags, "--", "sleep", "0.3")
    assert result.returncode == 0
    report = as_json("report", "named")
    assert (report["policy"], report["power_offset_w"], report["tuned_node_count"]) == ("paper", 33, 1)


def lowered_node(tmp_path):
    node = fake_node.small(tmp_path / "node", cpus=2)
    before = node.state()
    with fake_node.tuning_process(node):
        pass
    (journal,) = node.roots.run_dir.glob("*/journal*.json")
    assert node.state() != before
    return node, before, journal


def placed(path, node):
    record = json.loads(path.read_text().replace("@NODE@", str(node.roots.sysfs.parent)))
    return json.dumps(record | {"boot_id": boot_id(), "pid": 2**22})


def test_a_stored_journal_restores_the_node(release, tmp_path):
    node, before, journal = lowered_node(tmp_path)
    journal.write_text(placed(release / "journal.json", node))
    assert run("hpctune", "restore", env=os.environ | node.environ).returncode == 0
    assert node.state() == before and not journal.exists()


@pytest.mark.needs("root")
def test_a_stored_loan_is_taken_back_by_the_epilog(release, tmp_path):
    node, before, journal = lowered_node(tmp_path)
    journal.unlink()
    loan = node.roots.run_dir / "slurm/loan.json"
    loan.parent.mkdir(mode=0o755)
    loan.write_text(placed(release / "loan.json", node))
    for file in json.loads(loan.read_text())["files"]:
        os.chown(file["path"], 65534, -1)
    assert run("hpctune", "epilog", env=os.environ | node.environ | {"SLURM_JOB_ID": "7"}).returncode == 0
    assert node.state() == before and not loan.exists()
