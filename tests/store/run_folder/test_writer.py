import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from msgspec.structs import replace

from hpctune.model.settings import Setting
from hpctune.store.run_folder import parts
from hpctune.store.run_folder.reader import open_run
from hpctune.store.run_folder.series import read_timeline
from hpctune.store.run_folder.writer import RunWriter
from tests.support.runs import COMPUTE, DOMAINS, MEMORY, STARTED_UNIX_S, make_record, write_node, write_run

RECORD = make_record(domains=DOMAINS)


def ticks(first, last):
    return [(tick / 10, 0.1, "package-0", float(tick)) for tick in range(first, last)]


def logged(folder):
    return pd.read_parquet(folder / "power")["watts"].tolist()


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "PART_ROWS", 10)
    monkeypatch.setattr(parts, "MAX_BACKLOG_ROWS", 40)


def test_pandas_opens_the_power_as_it_is(tmp_path):
    record = replace(RECORD, simulated=True)
    rows = [(0.5, 0.5, "package-0", 100.0), (0.5, 0.5, "core-0", 60.0), (1.0, 0.5, "package-0", None)]
    RunWriter(tmp_path, record).flush(record, rows, [])

    power = pd.read_parquet(tmp_path / "power")

    assert list(power.columns) == ["time", "node", "domain", "watts", "interval_s", "in_total", "simulated"]
    assert power["time"][0] == pd.Timestamp(STARTED_UNIX_S + 0.5, unit="s", tz="UTC")
    assert power["domain"].tolist() == ["package-0", "core-0", "package-0"]
    assert power["watts"].isna().tolist() == [False, False, True]
    assert power["in_total"].tolist() == [True, False, True]
    assert power["simulated"].all()
    assert next(open_run(tmp_path).records()).domain_energy_j == {"package-0": 50.0, "core-0": 30.0}


def test_the_timeline_has_nulls_for_no_region_and_no_cap(tmp_path):
    rows = [(0.0, 3, COMPUTE, Setting(core=2000)), (1.0, 3, None, Setting())]
    RunWriter(tmp_path, RECORD).flush(RECORD, [], rows)

    timeline = pd.read_parquet(tmp_path / "timeline")

    assert timeline.loc[0, ["rank", "region", "core_mhz"]].tolist() == [3, "main;solve;compute", 2000]
    assert timeline.loc[1, ["region", "core_mhz", "uncore_mhz"]].isna().all()
    assert logged(tmp_path) == []


def test_parts_roll_over_with_no_row_lost_or_doubled(tmp_path, small_parts):
    writer = RunWriter(tmp_path, RECORD)
    for first in range(0, 35, 5):
        writer.flush(RECORD, ticks(first, first + 5), [])
        assert logged(tmp_path) == list(range(first + 5))
    assert len(os.listdir(tmp_path / "power")) == 4


def test_a_full_disk_keeps_the_old_data_and_a_bounded_backlog(tmp_path, small_parts, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = RunWriter(tmp_path, RECORD)
    writer.flush(RECORD, ticks(0, 5), [])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for first in 5, 30:
            with pytest.raises(OSError, match="No space"):
                writer.flush(RECORD, ticks(first, first + 25), [])
    assert logged(tmp_path) == list(range(5))
    assert os.listdir(tmp_path / ".tmp") == []

    writer.flush(RECORD, [], [])
    writer.flush(RECORD, ticks(55, 57), [])

    assert logged(tmp_path) == [*range(40), 55, 56]
    assert next(open_run(tmp_path).records()).rows_lost == 15


def test_a_folder_removed_during_the_run_is_made_again(tmp_path):
    writer = RunWriter(tmp_path / "r", RECORD)
    writer.flush(RECORD, ticks(0, 2), [])
    shutil.rmtree(tmp_path / "r")
    with pytest.raises(FileNotFoundError):
        writer.flush(RECORD, ticks(2, 4), [])
    writer.flush(RECORD, [], [])
    assert logged(tmp_path / "r") == [0, 1, 2, 3]


def test_a_killed_writer_leaves_every_flushed_row_and_never_loaded_pandas(tmp_path):
    script = """
import itertools, sys
from hpctune.store.records import NodeRecord
from hpctune.model.settings import Setting
from hpctune.store.run_folder.writer import RunWriter
record = NodeRecord(run_id="1.0", node="n1")
writer = RunWriter(sys.argv[1], record)
for tick in itertools.count():
    writer.flush(record, [(tick, 1.0, "package-0", tick)], [(tick, 0, ("main",), Setting())])
    print("pandas" in sys.modules, flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as child:
        answers = [child.stdout.readline() for _ in range(10)]
        child.send_signal(signal.SIGKILL)

    assert answers == [b"False\n"] * 10
    watts = logged(tmp_path)
    assert len(watts) >= 10
    assert watts == list(range(len(watts)))


def test_agents_that_follow_one_another_on_a_node_both_keep_their_data(tmp_path):
    write_node(tmp_path, turns=1)
    write_node(tmp_path, turns=1)
    assert len(logged(tmp_path)) == 400
    assert len(list(open_run(tmp_path).records())) == 2


def test_a_later_run_moves_the_earlier_aside_from_many_nodes_at_once(tmp_path):
    write_run(tmp_path, nodes=6, turns=1, run_id="1.0")
    before = logged(tmp_path)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: write_node(tmp_path, f"m{n}", turns=1, run_id="2.0"), range(8)))

    assert logged(tmp_path / "earlier/1.0") == before
    assert set(pd.read_parquet(tmp_path / "power")["node"]) == {f"m{n}" for n in range(8)}
    assert (open_run(tmp_path).run_id, open_run(tmp_path).replaced_runs) == ("2.0", 1)


def test_a_run_that_is_moved_aside_while_it_runs_follows_its_files(tmp_path):
    first, second = RunWriter(tmp_path, RECORD), RunWriter(tmp_path, other := replace(RECORD, run_id="43.0"))
    first.flush(RECORD, ticks(0, 2), [])
    second.flush(other, ticks(7, 8), [])
    first.flush(replace(RECORD, finished=True), ticks(2, 4), [])

    assert logged(tmp_path) == [7]
    assert logged(tmp_path / "earlier/42.0") == [0, 1, 2, 3]


def test_what_a_killed_mover_left_is_moved_at_the_end(tmp_path):
    write_node(tmp_path, turns=1, run_id="1.0")
    (tmp_path / "earlier/1.0").mkdir(parents=True)
    write_node(tmp_path, "n2", turns=1, run_id="2.0")
    assert set(pd.read_parquet(tmp_path / "power")["node"]) == {"n2"}


def test_names_stay_inside_the_folder_and_need_not_be_utf8(tmp_path):
    write_node(tmp_path / "r", "../_a+b/c", turns=1, run_id="../..", command=[os.fsdecode(b"caf\xe9")])

    assert os.listdir(tmp_path) == ["r"]
    assert set(pd.read_parquet(tmp_path / "r/power")["node"]) == {"../_a+b/c"}
    assert next(open_run(tmp_path / "r").records()).command == ["caf?"]


def test_with_many_busy_ranks_fewer_are_followed_and_their_boundaries_stay_true(tmp_path):
    writer = RunWriter(tmp_path, RECORD)
    for first in range(0, 1200, 50):
        steps = range(first, first + 50)
        rows = [(n / 10, rank, (COMPUTE, MEMORY)[n % 2], Setting()) for n in steps for rank in range(128)]
        writer.flush(RECORD, [], rows)

    run = open_run(tmp_path)
    stored = pd.read_parquet(tmp_path / "timeline")
    assert len(stored) < 6_000 + 120 * 100 + 128
    assert next(run.records()).ranks_thinned == (~stored["followed"]).sum() > 100
    timeline = read_timeline(run.nodes["n1"], run.started_unix_s)
    assert [timeline.paths[region] for region in timeline.region] == [COMPUTE, MEMORY] * 600
