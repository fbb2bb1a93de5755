import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.analysis.job import JobSummary
from hpctune.model.errors import HpctuneError
from hpctune.model.settings import Setting
from hpctune.store.records import Domain
from hpctune.store.run_folder import layout, parts, series
from hpctune.store.run_folder.reader import open_run
from hpctune.store.run_folder.series import PowerSeries, read_power, read_timeline
from hpctune.store.run_folder.writer import RunWriter
from tests.support.runs import COMPUTE, DOMAINS, MEMORY, STARTED_UNIX_S, make_record, write_node

SAMPLE = Path(__file__).parents[2] / "formats/run-folder-1"


def written(folder, power=(), timeline=(), **fields):
    record = make_record(**fields)
    RunWriter(folder, record).flush(record, power, timeline)
    run = open_run(folder)
    return run.nodes["n1"], run.started_unix_s


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_of_each_format_opens(version):
    run = open_run(SAMPLE.with_name(f"run-folder-{version}"))
    [record] = run.records()
    assert (record.version, record.energy_j) == (version, pytest.approx(1800))
    assert record.outcome.maps[0].chosen == Setting(core=2400, uncore=1200)
    assert JobSummary([record]).saved.percent == 10
    assert read_power(run.nodes["n1"], run.started_unix_s).total.energy_j == pytest.approx(1800)
    assert read_timeline(run.nodes["n1"], run.started_unix_s).paths == [COMPUTE, MEMORY]


@pytest.mark.parametrize("change", [{"version": 3}, {"version": 3, "ranks": "0-3"}])
def test_a_newer_format_is_refused(tmp_path, change):
    shutil.copytree(SAMPLE, tmp_path / "r")
    [path] = (tmp_path / "r/nodes").iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(HpctuneError, match="upgrade hpctune"):
        list(open_run(tmp_path / "r").records())


def test_a_long_series_read_a_part_at_a_time_says_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_ROWS", 20)
    monkeypatch.setattr(series, "OVERVIEW_SAMPLES", 10)
    chance = random.Random(0)
    power = [(n / 10, 0.1, "package-0", float(n)) for n in range(1, 301) if not 90 < n <= 120]
    timeline = [
        (n / 10, chance.randrange(5), chance.choice([COMPUTE, MEMORY, None]), Setting()) for n in range(300)
    ]
    files, origin_s = written(tmp_path, power, timeline, domains=DOMAINS)
    assert min(len(files.power), len(files.timeline)) > series.MAX_PARTS_AT_ONCE

    means_w = [np.nan if n == 3 else 15.5 + 30 * n for n in range(10)]
    assert series.read_overview(files, origin_s, 30).total.watts == pytest.approx(means_w, 1e-4, nan_ok=True)
    time_s, whole = np.arange(-1, 31, 0.07), read_timeline(files, origin_s)
    region, paths = series.regions_at(files, origin_s, time_s)
    assert (region.tolist(), paths) == (whole.at(time_s).tolist(), whole.paths)


def test_damaged_files_are_named(tmp_path):
    write_node(tmp_path, turns=1)
    files = open_run(tmp_path).nodes["n1"]
    for path in *files.records, *files.power:
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(HpctuneError, match=r"cannot read .*nodes/n1"):
        files.read_records()
    with pytest.raises(HpctuneError, match=r"power/n1.* is damaged"):
        read_power(files, 0)


def test_runs_that_moved_each_other_aside_still_give_the_later(tmp_path):
    write_node(tmp_path, turns=1, run_id="9.0")
    write_node(tmp_path, turns=1, run_id="10.0", started_unix_s=STARTED_UNIX_S + 1)
    layout.move_aside(tmp_path, "10.0")
    assert [record.run_id for record in open_run(tmp_path).records()] == ["10.0"]


def test_the_total_counts_each_joule_once_across_meters_of_different_rates(tmp_path):
    domains = [Domain("package-0", "", True), Domain("core-0", "", False), Domain("gpu-0", "", True)]
    fast = [(n, 1.0, name, 100.0) for n in (1, 2, 3, 4, 5, 6) for name in ("package-0", "core-0")]
    slow = [(2, 2.0, "gpu-0", 10.0), (4, 2.0, "gpu-0", None), (6, 2.0, "gpu-0", 30.0)]

    power = read_power(*written(tmp_path, fast + slow, domains=domains))

    np.testing.assert_allclose(power.total.watts, [110, 110, np.nan, np.nan, 130, 130])
    assert power.domains["gpu-0"].energy_j == 80


def test_a_node_with_no_meter_has_an_empty_series(tmp_path):
    assert len(read_power(*written(tmp_path)).total.watts) == 0


def test_the_node_is_in_the_region_of_most_of_its_ranks(tmp_path):
    rows = [(1.0, rank, COMPUTE) for rank in range(3)]
    rows += [(2.0, 0, MEMORY), (3.0, 1, MEMORY), (4.0, 0, None), (4.0, 1, None)]

    timeline = read_timeline(*written(tmp_path, timeline=[(*row, Setting()) for row in rows]))

    assert timeline.paths == [COMPUTE, MEMORY]
    assert timeline.at(np.array([0.5, 1.0, 2.5, 3.5, 4.5])).tolist() == [-1, 0, 0, 1, -1]


@given(st.lists(st.text(";%3B25é"), min_size=1))
def test_a_region_survives_the_timeline_whatever_its_names_hold(path):
    assert layout.split_path(layout.join_path(path)) == tuple(path)


@given(
    st.lists(st.tuples(st.floats(0.01, 5), st.floats(0, 900) | st.just(np.nan)), min_size=1),
    st.integers(1, 30),
)
def test_integrating_over_any_bins_keeps_the_energy(samples, bins):
    interval_s, watts = np.array(samples).T
    series = PowerSeries(np.cumsum(interval_s), interval_s, watts)

    energy_j, read_s = series.integrate(np.linspace(-1, series.time_s[-1] + 1, bins + 1))

    assert energy_j.sum() == pytest.approx(series.energy_j, abs=1e-6)
    assert read_s.sum() == pytest.approx(interval_s[~np.isnan(watts)].sum(), abs=1e-6)
