import time

import pytest

from hpctune.analysis.advice import advise
from hpctune.analysis.job import JobSummary
from hpctune.model.account import Entry, NodeAccount
from hpctune.model.notices import clock_lost
from hpctune.model.outcome import Outcome
from hpctune.store.records import PowerCapRecord, RegionRecord, StackRecord
from tests.support.runs import COMPUTE, node_data

UNTUNED = {"tuned": False, "account": None}
HELD = {"account": NodeAccount([Entry(None, 100, 18_000)], tuned_s=100)}  # with nothing compared
UNCOUNTED = [RegionRecord(COMPUTE, 1, 1, None, 0, 0)]
MOSTLY_UNCOUNTED = [RegionRecord(COMPUTE, 90, 1, None, 0, 0), RegionRecord(("a",), 2, 1, "visit", 2, 2)]
UNSEEN = {"sampler": "proc", "regions": [], "stacks": [StackRecord(("[app]",), 5)]}
UNREAD_OUTPUT = {"notices": ["--progress cannot read the job's output"], "notice_kinds": ["sampling"]}
CORE_LOST = {"notices": [clock_lost("core", "another tool set it").line], "notice_kinds": ["knobs"]}


def job(**options):
    return JobSummary([node_data(**{"turns": 10} | options)[0]])


def noticed(kind):
    return {"notices": ["any words at all"], "notice_kinds": [kind]}


@pytest.mark.parametrize(
    ("options", "action", "reason", "next_step"),
    [
        ({"metered": False, "policy": "guarded"}, "untuned", "no energy meter", "doctor"),
        (UNTUNED | {"policy": "monitor"}, "untuned", "only watches", "Leave out"),
        (UNTUNED | noticed("no-rights"), "untuned", "no rights", "doctor"),
        (UNTUNED | noticed("no-knobs"), "untuned", "cannot be set", "doctor"),
        (HELD | {"sampler": None, "stacks": [], "regions": []}, "untuned", "could not see", "--progress"),
        (HELD | {"stacks": [], "regions": []} | noticed("sampling"), "untuned", "no samples", "note"),
        (HELD | {"regions": [], "runtime_s": 3}, "untuned", "too soon", "a minute or more"),
        (HELD | {"regions": [], "runtime_s": 0.1, "exit_status": 1}, "untuned", "exit status 1", "Fix the"),
        (HELD | {"regions": [], "runtime_s": 35}, "untuned", "nothing to count", "--progress 'step"),
        (HELD | {"regions": MOSTLY_UNCOUNTED}, "undecided", "for most of the job", "--progress 'step"),
        (HELD | {"regions": UNCOUNTED}, "untuned", "count the program's progress", "hpctune_progress"),
        (HELD | UNSEEN | {"runtime_s": 5}, "untuned", "without perf events", "allow perf events"),
        (HELD | {"regions": [], "work_totals": {"progress mark": 9}}, "untuned", "counted the", "--progress"),
        (HELD | {"regions": [], "stacks": []} | UNREAD_OUTPUT, "untuned", "--progress could", "the note"),
        ({"max_slowdown_percent": 1.9, "figures": {"overhead_s": 1.5}}, "undecided", "over its", "own work"),
        (HELD, "undecided", "too little", "longer"),
        (HELD | {"policy": "paper"}, "undecided", "does not measure", "compare"),
        (HELD | noticed("stopped"), "undecided", "stopped early", "Remove the cause"),
        ({"exit_status": 3}, "undecided", "exit status 3", "Fix the"),
        ({"interrupted": True}, "undecided", "stopped by a signal", "reaches its end"),
        ({"finished": False, "exit_status": None}, "undecided", "not known how it ended", "reaches its end"),
        (UNTUNED | noticed("no-rights") | {"exit_status": 3}, "untuned", "clocks; the job failed", "doctor"),
        (HELD | {"regions": UNCOUNTED, "sampler": "proc"}, "untuned", "progress", "allow perf events"),
        ({"figures": {"stuck_s": 75}}, "undecided", "could not be put back", "restore"),
        ({"figures": {"unmetered_s": 75}}, "undecided", "meters missed", "doctor"),
        ({"figures": {"saved": -4, "margin": 0.1, "overhead_s": 4}}, "drop", "own work took 4.0%", "Take"),
        ({}, "keep", "saved 10.0%", "Nothing"),
        ({"max_slowdown_percent": 0.5}, "drop", "over its limit of 0.5%", "Take"),
        (CORE_LOST, "keep", "the core clock stopped being tuned", "Remove the cause"),
        (CORE_LOST | {"figures": {"saved": 0, "margin": 0.1}}, "undecided", "core clock", "Remove the cause"),
        (noticed("stopped"), "keep", "tuning stopped early", "Remove the cause"),
        ({"figures": {"saved": -1.5, "margin": 4}}, "undecided", "1.5% more energy", "Nothing so far"),
    ],
)
def test_the_advice_follows_from_the_run(options, action, reason, next_step):
    verdict, advised = advise(job(**options))
    assert verdict.action == action and reason in verdict.reason and next_step in advised
    assert bool(verdict.needs_s) == (next_step == "longer")


def test_only_a_job_that_completed_or_still_runs_has_a_saving():
    unfinished = {"finished": False, "exit_status": None}
    for options in {"exit_status": 1}, {"interrupted": True}, {"exit_status": None}, unfinished:
        assert (job(**options).saved, job(**options).saved_j) == (None, None)
    assert job(**unfinished, started_unix_s=time.time() - 100).saved.percent == pytest.approx(10, abs=0.1)


def test_a_short_run_that_lost_energy_gets_no_firm_verdict():
    verdict, advised = advise(job(turns=1, figures={"saved": -3, "margin": 0.5}))
    assert verdict.action == "undecided" and "used 3.0% more energy" in verdict.reason
    assert "too short" in verdict.reason and "several minutes" in advised


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, True), ({"max_slowdown_percent": 1.9}, False), (HELD, None), ({"policy": "paper"}, None)],
)
def test_the_bound_is_judged_only_where_there_is_one_and_the_slowdown_is_measured(options, kept):
    assert job(**options).bound_kept is kept


HOLDS, MISSES = PowerCapRecord(200, 100, 19_800, 0), PowerCapRecord(200, 100, 23_000, 90)


@pytest.mark.parametrize(
    ("options", "action", "reason", "next_step"),
    [
        ({"max_slowdown_percent": 0.1, "figures": {"saved": -5}}, "keep", "held the cap of 200 W", "Nothing"),
        ({"power_cap": PowerCapRecord(205, 100, 19_800, 0, True)}, "keep", "averaged 205 W", "Nothing"),
        (HELD | {"regions": []}, "keep", "drew 198 W", "--progress"),
        ({"power_cap": MISSES}, "over-cap", "for 90% of the time", "Raise --power-cap"),
        ({"power_cap": MISSES} | noticed("stopped"), "over-cap", "stopped early", "Remove the cause"),
        (UNTUNED | noticed("no-rights"), "untuned", "did not hold the cap", "doctor"),
        ({"power_cap": PowerCapRecord(200, 0, 0, 0)}, "undecided", "no power was measured", "doctor"),
        ({"exit_status": 3}, "undecided", "exit status 3", "Fix the"),
    ],
)
def test_a_capped_job_is_judged_by_its_cap(options, action, reason, next_step):
    verdict, advised = advise(job(**{"power_cap": HOLDS} | options))
    assert verdict.action == action and reason in verdict.reason and next_step in advised


@pytest.mark.parametrize(
    ("remark", "action"),
    [
        ("the node shows no frequencies that Slurm could set", "untuned"),
        ("Slurm did not apply core 2000 MHz: ask your site whether it honours such requests", "untuned"),
        ("per-step works only before a plain srun that asks for no frequency", "untuned"),
        ("step 2 of this case ran at core 2000 MHz", "undecided"),
    ],
)
def test_per_step_is_undecided_only_while_its_series_can_go_on(remark, action):
    verdict, next_step = advise(job(**UNTUNED, policy="per-step", outcome=Outcome(remark=remark)))
    assert (verdict.action, verdict.reason) == (action, remark)
    assert ("next step" in next_step) == (action == "undecided")


@pytest.mark.parametrize("turns", [1, 2, 5])
def test_a_short_run_that_its_overhead_puts_over_the_limit_says_so_but_is_not_dropped(turns):
    short = job(
        turns=turns, max_slowdown_percent=0.5, figures={"saved": -3, "margin": 0.5, "overhead_s": 0.2 * turns}
    )
    verdict, advised = advise(short)
    assert (verdict.action, short.bound_kept) == ("undecided", False)
    assert "over its limit of 0.5%" in verdict.reason and "too short" in verdict.reason
    assert "several minutes" in advised
