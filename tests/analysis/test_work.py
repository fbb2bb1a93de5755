import pytest

from hpctune.analysis.job import JobSummary
from hpctune.store.records import RegionRecord
from hpctune.views.summary import summary_lines
from tests.support.runs import STARTED_UNIX_S, make_record


def node(name="n1", ranks=(0,), regions=(), **fields):
    return make_record(
        name, ranks=list(ranks), runtime_s=100, energy_j=20_000, regions=list(regions), **fields
    )


def region(name, time_s, unit, per_s, counted_s):
    return RegionRecord((name,), time_s, 200 * time_s, unit, per_s * counted_s, 9, counted_s)


@pytest.mark.parametrize("counted_s", [8, 80, 320], ids=["sampled", "one rank", "four ranks"])
def test_the_steps_do_not_grow_with_the_ranks_or_nodes_but_their_energy_does(counted_s):
    regions = [region("solve", 80, "call of step", 5, counted_s)]
    work = JobSummary([node(ranks=range(4), regions=regions), node("n2", range(4, 8), regions)]).work
    assert work == ("call of step", 400, 5, 80, True, "regions")


def test_one_counter_adds_up_over_regions_but_visits_of_different_regions_do_not():
    def work(unit):
        return JobSummary([node(regions=[region("a", 60, unit, 2, 30), region("b", 40, unit, 1, 40)])]).work

    assert work("progress mark")[:2] == ("progress mark", 160)
    assert work("visit")[:3] == ("call of a", 120, 1.2)
    assert work("instruction outside waits") is None


def test_a_whole_count_beats_an_estimate_and_adds_up_over_the_agents_of_a_node():
    first = node(regions=[region("a", 60, "call of f", 9, 30)], work_totals={"step": 30})
    later = node(work_totals={"step": 20}, started_unix_s=STARTED_UNIX_S + 100)
    assert JobSummary([first, later]).work == ("step", 50, 0.25, 800, False, "job")


def test_joules_that_lack_a_meter_or_a_node_are_a_lower_limit():
    for fields in {"energy_partial": True}, {"node_count": 2}:
        record = node(work_totals={"step": 40}, finished=True, exit_status=0, **fields)
        assert "40 steps: 0.400 a second, at least 500 J each" in summary_lines([record], "run")


def test_a_python_loops_count_is_an_estimate_and_its_joules_are_of_the_steps_that_were_seen():
    regions = [region("train", 40, "step", 5, 30), region("load", 50, None, 0, 0)]
    fields = {"regions": regions, "work_totals": {"step": 243}, "loop_units": ["step"]}
    records = [node(**fields), node("n2", [1], **fields)]
    assert JobSummary(records).work == ("step", 243, 5, 80, True, "loop")
    assert "about 243 steps: 5.00 a second, 80.0 J each" in summary_lines(records, "run")


def test_marks_may_lack_the_last_ones():
    assert JobSummary([node(work_totals={"progress mark": 40})]).work.is_estimated
