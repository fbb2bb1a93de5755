"""One trial of each fault. benchmarks/faults.py runs hundreds."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import faults
from tests.support.faults import FAULTS, NEED_MOUNTS, Trial
from tests.support.hooked import public_folder

pytestmark = pytest.mark.needs("gcc")


def can_mount():
    return subprocess.run(["sh", "-c", "unshare --mount true"], capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def verdicts(programs):
    """Trials mostly wait, so they run side by side."""
    with public_folder() as folder, ThreadPoolExecutor(4) as pool:
        yield {
            fault: pool.submit(Trial(folder / str(seed), programs, fault, seed, "tuned", "static").run)
            for seed, fault in enumerate(FAULTS)
            if fault not in NEED_MOUNTS or can_mount()
        }


@pytest.mark.parametrize("fault", FAULTS)
def test_the_job_the_node_the_data_and_the_claim_survive(verdicts, fault):
    if fault not in verdicts:
        pytest.skip("needs the right to mount")
    verdict = verdicts[fault].result()
    assert verdict.harms == []
    assert verdict.landed


def test_a_guarded_run_that_is_cancelled_claims_no_saving(programs):
    with public_folder() as folder:
        verdict = Trial(folder, programs, "send SIGTERM twice", 0, "tuned", "guarded").run()
    assert verdict.landed and not verdict.claimed and verdict.harms == []


def test_a_trial_sees_a_wrong_saving(programs, monkeypatch):
    def unseen_use(trial):
        yield
        trial.node.put(".", unmetered=0)
        trial.node.counters = trial.node.counters | {"unmetered": [0, 400.0, None, str]}
        yield True

    monkeypatch.setitem(FAULTS, "unseen use", unseen_use)
    with public_folder() as folder:
        assert Trial(folder, programs, "unseen use", 0, "tuned", "guarded").run().wrong_saving


def test_a_trial_sees_each_kind_of_harm(programs, monkeypatch):
    def unannounced(trial):
        yield
        faults.kill_all(trial.node)
        next(trial.out.glob("nodes/*.json")).write_text("{")
        yield True

    monkeypatch.setitem(FAULTS, "unannounced", unannounced)
    with public_folder() as folder:
        verdict = Trial(folder, programs, "unannounced", 0, "recorded", "static").run()
    assert verdict.broken_job and verdict.node_changed and verdict.unreadable
