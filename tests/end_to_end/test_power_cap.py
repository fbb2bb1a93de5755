"""A power cap on real programs. Only the hardware's files are faked."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hpctune.agent import power_cap
from hpctune.config.run_options import RunOptions
from tests.support import fake_node, faults
from tests.support.hooked import public_folder
from tests.support.jobs import as_json, records, wrap
from tests.support.paced.runs import TOOLS, mean_powers_w, paced_launch, run_paced
from tests.support.slurm import wait_for

CPUS = sorted(os.sched_getaffinity(0))
DEATHS = "kill a program", "kill the agent", "kill everything", "send SIGTERM twice"


def has_metered_the_cap(folder):
    caps = [record.power_cap for record in records(folder)] if any(folder.glob("nodes/*.json")) else []
    return any(cap and cap.capped_s for cap in caps)


@pytest.mark.needs("gcc")
def test_a_job_that_dies_under_a_cap_leaves_the_node_as_it_found_it(monkeypatch):
    monkeypatch.setattr(faults, "COMPARING_S", 1.0)
    with public_folder() as folder, ThreadPoolExecutor(len(DEATHS)) as pool:
        programs = faults.build(folder)
        trials = [
            faults.Trial(folder / str(seed), programs, death, seed, "tuned", "guarded")
            for seed, death in enumerate(DEATHS)
        ]
        for trial in trials:
            trial.environ["HPCTUNE_POWER_CAP"] = "92"
        verdicts = list(pool.map(faults.Trial.run, trials))
        assert as_json("report", trials[0].out)["power_cap"]["watts"] == 92
    assert [(verdict.landed, verdict.harms) for verdict in verdicts] == [(True, [])] * len(DEATHS)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--power-offset", 0), "W at its lowest clocks: raise the cap."),
        (("--policy", "monitor"), "--policy monitor changes no clock during a run: use guarded."),
    ],
)
def test_a_cap_that_cannot_be_held_is_told_while_the_job_runs(tmp_path, flags, cause):
    node, printed = fake_node.small(tmp_path, os.cpu_count()), tmp_path / "stderr"
    before, line = node.state(), map(str, wrap(tmp_path / "run", "--power-cap", 20, *flags))
    with (
        node.powered(),
        printed.open("w") as stderr,
        subprocess.Popen(
            [*line, "cat"], env=os.environ | node.environ, stdin=subprocess.PIPE, stderr=stderr
        ) as job,
    ):
        wait_for(lambda: cause in printed.read_text(), "the warning")
        assert job.poll() is None and "the power cap of 20 W cannot be held" in printed.read_text()
        # The warning for `monitor` comes at once, before the meter has moved.
        wait_for(lambda: has_metered_the_cap(tmp_path / "run"), "a reading under the cap")
    assert job.returncode == 0 and node.state() == before
    assert printed.read_text().count("cannot be held") == 1
    assert as_json("report", tmp_path / "run")["power_cap"]["share_over"] == 1


def test_the_cap_is_the_lower_of_the_users_and_the_sites_and_outlasts_a_mistyped_file(tmp_path, monkeypatch):
    site, roots = tmp_path / "site.toml", fake_node.small(tmp_path).roots
    monkeypatch.setenv("HPCTUNE_SITE_CONFIG", str(site))
    monkeypatch.setattr(power_cap, "READ_PERIOD_S", 0.001)
    site.write_text("[site]\npower_cap = 250\n")
    source = power_cap.CapSource(RunOptions(power_cap=300), roots)
    assert source.watts == 250
    site.write_text("[site]\npower_cap = ")
    for _ in range(10):
        time.sleep(0.002)
        source.refresh()
        assert source.watts == 250
    site.write_text("[site]\npower_cap = 400\n")
    wait_for(lambda: source.refresh() or source.watts == 300, "the user's cap")


@pytest.mark.long
@pytest.mark.needs(*TOOLS)
def test_a_program_that_changes_its_phase_is_held_under_the_cap(tmp_path):
    _, report = run_paced(tmp_path, "phases", 36, CPUS[:1], flags=("--power-cap", 200))
    assert mean_powers_w(tmp_path, 10)[100:].max() < 1.02 * 200
    assert 190 < report["power_cap"]["mean_w"] < 201 and report["power_cap"]["share_over"] < 0.01


@pytest.mark.long
@pytest.mark.needs(*TOOLS)
def test_a_running_job_follows_a_cap_that_the_site_sets_within_a_minute(tmp_path):
    site = tmp_path / "site.toml"
    with paced_launch(tmp_path, "computing", 40, CPUS[:1]) as (line, environment):
        environment["HPCTUNE_SITE_CONFIG"] = str(site)
        with subprocess.Popen(line, env=environment, stdout=subprocess.DEVNULL) as job:
            wait_for(lambda: any(tmp_path.glob("out/nodes/*.json")), "the first record")
            site.write_text("[site]\npower_cap = 190\n")
    assert job.returncode == 0 and 180 < mean_powers_w(tmp_path, 10)[320] < 1.02 * 190
    assert as_json("report", tmp_path / "out")["power_cap"]["watts"] == 190
