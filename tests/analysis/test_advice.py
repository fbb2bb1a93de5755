import pytest

from hpctune.analysis.advice import advise
from hpctune.analysis.job import JobSummary
from hpctune.analysis.potential import Potential, potential
from hpctune.model.account import Entry, NodeAccount
from hpctune.model.outcome import Forecast, Outcome
from hpctune.store.records import RegionRecord
from tests.support.runs import COMPUTE, node_data

UNTUNED = {"tuned": False, "account": None}
HELD = {"account": NodeAccount([Entry(None, 100, 18_000)], tuned_s=100)}  # with nothing compared
UNCOUNTED = [RegionRecord(COMPUTE, 1, 1, None, 0, 0)]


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
        (HELD | {"sampler": None, "stacks": [], "regions": []}, "untuned", "could not see", "doctor"),
        (HELD | {"stacks": [], "regions": []} | noticed("sampling"), "untuned", "no look", "note"),
        (HELD | {"regions": [], "runtime_s": 3}, "untuned", "too soon", "a minute or more"),
        (HELD | {"regions": [], "runtime_s": 0.1, "exit_status": 1}, "untuned", "exit status 1", "Fix the"),
        (HELD | {"regions": []}, "untuned", "100 ms", "Mark"),
        (HELD | {"regions": UNCOUNTED}, "untuned", "count the program's progress", "Mark"),
        (HELD, "undecided", "too little", "longer"),
        (HELD | {"policy": "paper"}, "undecided", "does not measure", "compare"),
        (HELD | noticed("stopped"), "undecided", "stopped early", "Remove the cause"),
        (HELD | {"runtime_s": 5, "exit_status": 3}, "undecided", "exit status 3", "Fix the"),
        ({"figures": {"unmetered_s": 75}}, "undecided", "meters missed", "doctor"),
        ({"figures": {"saved": -4, "margin": 0.1, "overhead_s": 4}}, "drop", "own work took 4.0%", "Take"),
        ({}, "keep", "saved 10.0%", "Nothing"),
        ({"max_slowdown_percent": 0.5}, "keep", "2.0% longer", "over its limit of 0.5%"),
        ({"outcome": Outcome(forecast=Forecast(11, 14, 15, 1))}, "keep", "saved", "--max-slowdown 10"),
    ],
)
def test_the_advice_follows_from_the_run(options, action, reason, next_step):
    verdict, advised = advise(job(**options))
    assert verdict.action == action and reason in verdict.reason and next_step in advised
    assert bool(verdict.needs_s) == (next_step == "longer")


def test_the_possible_saving_is_the_measured_one_and_its_losses():
    forecast = Outcome(forecast=Forecast(12, 15, 16, tunable_share=0.8))
    assert potential(job(outcome=forecast, figures={"saved": 9, "overhead_s": 1})) == Potential(
        possible=20,
        learning=2,
        overhead=1,
        bound=4,
        untunable_time=4,
        untuned_time=0,
        once_learned=11,
        with_wider_bound=14,
    )
    stopped = potential(job(outcome=forecast, figures={"saved": 3, "tuned_share": 0.25}))
    assert stopped.untuned_time == 9
    assert potential(job(outcome=forecast, max_slowdown_percent=10)).with_wider_bound is None
    assert potential(job(outcome=forecast, **HELD)) is None
