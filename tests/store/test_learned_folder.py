"""Jobs that share the folder of learned settings."""

import errno
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hpctune.model.errors import HpctuneError
from hpctune.store import learned
from hpctune.store.learned import shared_files
from tests.support.memories import memory, run_of


def save(case, *arguments, **options):
    learned.save("build", "cpu", "app", case, *arguments, **options)


def runs():
    return {case.name: case.runs for case in learned.load("build", "cpu")}


def precision():
    (case,) = learned.load("build", "cpu")
    return case.memories[0].time.precision[0]


def suffixes():
    return sorted(path.suffix for path in learned.folder().iterdir())


@pytest.mark.parametrize("is_patient", [True, False], ids=["taking turns", "all compacting at once"])
def test_twenty_jobs_that_end_at_once_lose_nothing(monkeypatch, is_patient):
    if not is_patient:
        monkeypatch.setattr(shared_files, "DRAFT_PATIENCE_S", 0.0)
    together = threading.Barrier(20)

    def job(number):
        together.wait()
        save(run_of(memory(1000 + number, log_time=1 + number % 4), saved_j=1.0))
        return sum(runs().values())

    with ThreadPoolExecutor(20) as jobs:
        assert all(1 <= seen <= 20 for seen in jobs.map(job, range(20)))

    cases = learned.load("build", "cpu")
    assert runs() == {f"input {number}": 5 for number in range(1, 5)}
    assert sorted(s["core"] for case in cases for s in case.memories[0].settings) == list(range(1000, 1020))


def test_a_job_that_is_overtaken_while_it_compacts_overwrites_nothing(monkeypatch):
    monkeypatch.setattr(shared_files, "DRAFT_PATIENCE_S", 0.0)
    others = [run_of(memory(), name=name, is_named=True) for name in "bc"]

    def overtake(descriptor):
        if others:
            save(others.pop())

    monkeypatch.setattr(os, "fsync", overtake)
    save(run_of(memory(), name="a", is_named=True))

    assert runs() == {"a": 1, "b": 1, "c": 1}
    assert suffixes() == [".json"]


@pytest.mark.parametrize("killed_at", ["replace", "unlink"])
def test_a_job_that_is_killed_while_it_compacts_counts_once(monkeypatch, killed_at):
    save(run_of(memory()))
    real = getattr(Path, killed_at)

    def killed(path, *arguments, **options):
        if path.suffix == {"replace": ".draft", "unlink": ".ended"}[killed_at]:
            raise KeyboardInterrupt
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, killed_at, killed)
        save(run_of(memory()))

    assert (runs(), suffixes()) == ({"input 1": 2}, [".ended", ".json"])
    save(run_of(memory()))
    assert (runs(), suffixes()) == ({"input 1": 3}, [".json"])


def test_a_killed_jobs_draft_holds_up_compaction_only_for_a_while():
    save(run_of(memory()))
    (draft := learned.file_for("build", "cpu").with_suffix(".00.draft")).touch()
    save(run_of(memory()))
    assert (runs(), suffixes()) == ({"input 1": 2}, [".draft", ".ended", ".json"])

    os.utime(draft, (0, 0))
    save(run_of(memory()))
    assert (runs(), suffixes()) == ({"input 1": 3}, [".json"])


def test_a_later_save_of_a_run_replaces_its_earlier_one_whoever_compacts_meanwhile():
    for _ in range(3):
        save(run_of(memory(), runs=0), "long", has_ended=False)
    assert (runs(), precision()) == ({"input 1": 0}, 100)
    assert learned.find("app") == [learned.file_for("build", "cpu")]

    save(run_of(memory()))
    save(run_of(memory()), "long")
    assert (runs(), precision(), suffixes()) == ({"input 1": 2}, 195, [".json"])


def test_what_a_killed_run_had_saved_is_kept():
    save(run_of(memory(), runs=0), "killed", has_ended=False)
    os.utime(*learned.folder().iterdir(), (0, 0))
    save(run_of(memory()))
    assert (runs(), precision(), suffixes()) == ({"input 1": 1}, 195, [".json"])


def test_one_damaged_run_costs_no_other():
    save(run_of(memory()))
    learned.file_for("build", "cpu").with_suffix(".00.ended").write_text("{")
    assert runs() == {"input 1": 1}
    save(run_of(memory()))
    assert (runs(), suffixes()) == ({"input 1": 2}, [".json"])


def test_a_main_file_that_cannot_be_read_for_a_moment_is_not_replaced(monkeypatch):
    save(run_of(memory()))
    real = Path.open

    def failing(path, *arguments, **options):
        if path.suffix == ".json":
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(HpctuneError, match="Input/output"):
        patch.setattr(Path, "open", failing)
        save(run_of(memory(), name="other", is_named=True))
    assert runs() == {"input 1": 1}


def test_forgetting_takes_the_runs_under_way_too():
    save(run_of(memory()))
    save(run_of(memory(log_time=1.0), runs=0), "other", has_ended=False)
    save(run_of(memory(), runs=0), "same", has_ended=False)

    learned.forget(learned.find("app"), "input 2")
    assert (runs(), suffixes()) == ({"input 1": 1}, [".json", ".running"])
    learned.forget(learned.find("app"))
    assert suffixes() == []


def test_a_site_publishes_by_copying_the_files(tmp_path):
    save(run_of(memory()))
    save(run_of(memory(log_time=1.0)))
    assert len(json.loads(learned.file_for("build", "cpu").read_text())["cases"]) == 2
    for path in learned.folder().iterdir():
        shutil.move(path, tmp_path)

    cases = learned.load_with_the_sites("build", "cpu", str(tmp_path))
    assert [case.name for case in cases] == ["site's input 1", "site's input 2"]
