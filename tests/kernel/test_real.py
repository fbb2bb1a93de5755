"""Linux's own cpufreq, frequency QoS, powercap and uncore code. `scripts/test-long` runs it all."""

import json
import os
from pathlib import Path

import pytest

from tests.kernel import behaviours, jobs, machine, sequences
from tests.support.hooked import need_nobody, public_folder
from tests.support.jobs import EXAMPLES, INCLUDE, compile_c

RELEASES = machine.releases()
IS_LONG = bool(os.environ.get("HPCTUNE_TESTS_LONG"))
STATIC = "hpctune run --policy static --core-mhz 1600 --uncore-mhz 1800 --"

pytestmark = [
    pytest.mark.kernel,
    pytest.mark.needs("root", *machine.TOOLS),
    pytest.mark.timeout(1800 if IS_LONG else 400),
]


@pytest.fixture(scope="module", params=(RELEASES if IS_LONG else RELEASES[:1]) or [None])
def guest(request):
    need_nobody()
    if request.param is None:
        (pytest.fail if os.environ.get("HPCTUNE_TESTS_NEED_ALL") else pytest.skip)(
            "needs linux-headers-amd64"
        )
    with public_folder() as folder:
        program = compile_c(EXAMPLES / "c/two_regions.c", folder)
        marked = compile_c(Path(__file__).with_name("marked.c"), folder, f"-I{INCLUDE}")
        with machine.booted(request.param, parallel=IS_LONG) as guest:
            guest.program, guest.marked = program, marked
            yield guest


@pytest.mark.parametrize("behaviour", behaviours.ALL)
def test_behaviour(guest, behaviour):
    guest.call(behaviours.on_the_real_kernel, behaviour.__name__)


def test_caps_hotplug_kills_and_jobs_leave_the_node_as_it_was(guest):
    lives = [guest.call(sequences.live_on_the_real_kernel, seed) for seed in range(100 if IS_LONG else 3)]
    print(f"{sum(life[0] for life in lives)} of {len(lives)} were as before without a further hook")
    assert [story for _, restored, story in lives if not restored] == []


def test_a_static_run_is_set_before_its_program_starts_and_undone_after_sigkill(guest):
    done = guest.call(jobs.job, f"{STATIC} sh -c 'echo $({jobs.SHOW_LIMITS}); sleep 600'", (60, 40), True)
    assert done["output"].split() == ["1600000", "1600000", "1800000"]
    assert done["left"][:2] != done["before"][:2]
    assert done["after"] == done["before"]


def test_a_user_tunes_an_epyc_through_the_root_setter_and_is_killed(guest):
    before, held, after, watts, log = guest.call(jobs.through_hsmp)
    assert (before, held, after) == (["65535,2800", "-1"], ["2100,2100", "1"], ["65535,2800", "-1"]), log
    assert watts == [pytest.approx(100, abs=0.1)]


@pytest.mark.long
def test_per_step_gets_a_lower_clock_from_slurm_and_sees_it_applied(guest):
    said, governor, limits = guest.call(jobs.steps_under_slurm, str(guest.marked), 2)
    print(*said)
    assert "step 1 of this case ran at the node's own clocks" in said[0]
    assert "step 2 of this case ran at core" in said[1] and "% energy" in said[1]
    assert (governor, limits) == ("performance", [800_000, 3_000_000])


@pytest.mark.long
def test_a_job_with_no_hpctune_in_it_costs_no_write(guest):
    done = guest.call(jobs.job, "cat /sys/module/test_node/parameters/requests")
    assert done["output"].split() == ["0", str(2**31 - 1)] * 2
    assert "1 of 7 values had changed" in done["log"]  # perf events
    assert done["after"] == done["before"]


@pytest.mark.long
def test_a_static_run_counts_a_counter_that_wraps_and_restores_the_node_itself(guest):
    done = guest.call(jobs.job, f"{STATIC} sleep 40")
    (record,) = done["records"]
    metered_s = record["runtime_s"] - record["account"]["unmetered_s"]
    assert record["energy_j"] > 2000 and not record["energy_partial"]
    assert record["energy_j"] / metered_s == pytest.approx(20 + 22.5 + 2 * 1.6**2 / 0.3, rel=0.1)
    assert done["left"][:2] == done["before"][:2] and done["after"] == done["before"]


@pytest.mark.long
def test_the_probe_sees_both_knobs_move_power(guest):
    done = guest.call(jobs.job, "hpctune doctor --probe --seconds 40 --json || true", (100, 100))
    diagnosis = json.loads(done["output"])
    print(diagnosis["probe"]["axes"])
    assert [(axis["axis"], axis["moves_power"]) for axis in diagnosis["probe"]["axes"]] == [
        ("core", True),
        ("uncore", True),
    ]
    assert all(axis["speed_ratio"] < 0.85 for axis in diagnosis["probe"]["axes"])
    assert not diagnosis["simulated"] and done["after"] == done["before"]


@pytest.mark.long
def test_a_learning_run_lowers_the_clock_that_does_not_matter(guest):
    """Visits must last well over a region's 100 ms on a fast host too, or none is found."""
    done = guest.call(
        jobs.job,
        f"hpctune run --max-slowdown 30 --power-offset 0 {jobs.NO_PROBES} -- {guest.program} 60 1.5",
        (0, 100),
    )
    (record,) = done["records"]
    print(
        record["outcome"].get("saving"), record["notices"], [m["chosen"] for m in record["outcome"]["maps"]]
    )
    assert min(learned["chosen"][0] or 3000 for learned in record["outcome"]["maps"]) < 3000
    assert done["left"][:2] == done["before"][:2] and done["after"] == done["before"]
