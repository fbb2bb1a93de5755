import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from hpctune.analysis.job import JobSummary, call_tree
from hpctune.analysis.job.nodes import outliers
from hpctune.model.outcome import Outcome
from hpctune.model.settings import Setting
from hpctune.store.records import RegionRecord, StackRecord
from tests.support.runs import COMPUTE, STARTED_UNIX_S, make_record, node_data, region_map


def record(node="n1", **options):
    return node_data(node, turns=1, **options)[0]


def test_energy_adds_up_and_time_runs_from_the_first_start_to_the_last_end():
    job = JobSummary([record(ranks=(0, 1, 2)), record("n2", ranks=(3,), started_unix_s=STARTED_UNIX_S + 2)])
    assert (job.energy_j, job.runtime_s, job.rank_count) == (pytest.approx(3600), 12, 4)
    assert [(job.time_in(region), region.energy_j) for region in job.regions] == [(6, 2400), (4, 1200)]
    assert job.saved_j == pytest.approx((3600 + 50 * 20) / 9)


def test_untuned_time_and_untuned_nodes_count_and_save_nothing():
    stopped = JobSummary([record(figures={"saved": 15, "tuned_share": 0.02})])
    assert (stopped.saved.percent, stopped.tuned_share) == pytest.approx((0.35, 0.02), abs=0.005)
    others = [record(f"n{n}", tuned=False, account=None) for n in range(2, 9)]
    job = JobSummary([record(), *others])
    assert (job.saved.percent, job.tuned_share) == pytest.approx((100 / 73, 1 / 8), abs=0.001)


def test_overhead_is_the_time_taken_from_the_job():
    job = JobSummary([record(figures={"overhead_s": 0.3}), record("n2", figures={"overhead_s": 0.1})])
    assert (job.overhead_percent, job.own_cpu_percent) == pytest.approx((2.0, 0.4))


@pytest.mark.parametrize(
    ("fields", "nodes", "names"),
    [
        ({"node_count": 4}, 2, []),
        ({"node_count": 4, "node_list": "n[1-3],gpu7"}, 2, ["n2", "gpu7"]),
        ({"rank_count": 7}, 2, []),
        ({"rank_count": 6, "node_list": "n[1-3]"}, 1, ["n2"]),
        ({"rank_count": 6, "node_list": "n[1-9]"}, 1, []),  # the launcher used only some of the job's nodes
        ({"rank_count": 6, "node_list": "n1,n3"}, 0, []),  # ranks that were not wrapped
        ({"rank_count": 4, "node_list": "n[1-9]"}, 0, []),
    ],
)
def test_a_missing_node_is_found_and_saves_nothing(fields, nodes, names):
    job = JobSummary([record(ranks=(0, 1), **fields), record("n3.example", ranks=(2, 3), **fields)])
    assert (job.missing.nodes, job.missing.names, job.energy_partial) == (nodes, names, nodes > 0)
    assert job.saved.percent == pytest.approx(100 / (1 + 9 * (2 + nodes) / 2), abs=0.001)
    assert job.tuned_share == pytest.approx(2 / (2 + nodes))


def test_an_unmetered_node_makes_the_energy_partial_and_the_saving_unknown():
    job = JobSummary([record(), record("n2", metered=False)])
    assert (job.energy_partial, job.saved, job.saved_j, job.slowdown.percent) == (True, None, None, 2)


def test_two_agents_on_one_node_count_each_joule_once():
    second = record(ranks=(1,), tuned=False, account=None, started_unix_s=STARTED_UNIX_S + 5)
    job = JobSummary([record(), second])
    assert (job.energy_j, job.nodes["n1"].runtime_s, job.tuned_share) == pytest.approx((2700, 15, 2 / 3))
    assert sum(region.energy_j for region in job.regions) == pytest.approx(2700)
    assert job.saved_j == pytest.approx(2300 / 9)


def test_a_nodes_last_offset_serves_for_all_its_time():
    later = {"started_unix_s": STARTED_UNIX_S + 10, "power_offset_source": "measured"}
    jumped, steady = (JobSummary([record(power_offset_w=first_w), record(**later)]) for first_w in (200, 50))
    assert (jumped.offset_w, jumped.offset_source, jumped.saving) == (50, "measured", steady.saving)


@pytest.mark.parametrize("fields", [{"energy_j": 0.0, "runtime_s": 0.6}, {"energy_j": 9.0, "runtime_s": 0.3}])
def test_a_frozen_meter_or_an_instant_step_is_not_measured(fields):
    job = JobSummary([record(account=None, overhead_percent=105.6, **fields)])
    assert {job.energy_j, job.regions[0].energy_j, job.overhead_percent, job.own_cpu_percent} == {None}


def test_a_region_has_the_setting_that_most_ranks_chose():
    choices = [
        Setting(core=1200, uncore=1200),
        Setting(core=1600, uncore=1200),
        Setting(core=1600, uncore=1200),
    ]
    maps = [replace(region_map(COMPUTE, chosen), rank=rank) for rank, chosen in enumerate(choices)]
    compute, memory = JobSummary([record(outcome=Outcome(maps))]).regions
    assert (compute.chosen, compute.map.rank, memory.chosen) == (choices[1], 1, Setting())


def test_outliers_stand_out_from_the_spread_and_from_the_median():
    def outlying(*powers_w):
        nodes = [make_record(f"n{n}", runtime_s=1, energy_j=power_w) for n, power_w in enumerate(powers_w)]
        return outliers(JobSummary(nodes).nodes.values())

    assert outlying(100, 101, 99, 100, 130, 60) == pytest.approx({"n5": -0.4, "n4": 0.3})
    assert outlying(100, 100, 100, 100, 103) == outlying(70, 85, 100, 115, 130) == outlying(100, 300) == {}


def test_a_stack_gets_the_energy_of_its_innermost_region():
    regions = [RegionRecord(("a",), 1, 10, None, 0, 0), RegionRecord(("a", "b"), 4, 80, None, 0, 0)]
    stacks = [
        StackRecord(tuple(path), time_s) for path, time_s in (("a", 1), ("ab", 1), ("abc", 3), ("z", 9))
    ]
    energies_j = call_tree.stack_energies(
        JobSummary([make_record(runtime_s=9, energy_j=100, regions=regions, stacks=stacks)])
    )
    assert {"".join(path): j for path, j in energies_j.items()} == {"a": 10, "ab": 20, "abc": 60, "z": 10}


def test_a_function_gets_the_energy_of_its_time_before_it_became_a_region():
    stacks = [StackRecord(("imports",), 2), StackRecord(("step",), 8)]
    record = make_record(runtime_s=10, energy_j=100, stacks=stacks)
    record.regions = [RegionRecord(("step",), 5, 50, None, 0, 0)]
    assert call_tree.stack_energies(JobSummary([record])) == {("imports",): 20, ("step",): 80}


@given(st.dictionaries(st.text("abc", min_size=1, max_size=5), st.floats(0.01, 99), min_size=1), st.data())
def test_the_tree_keeps_all_energy_and_shows_every_region(stacks, data):
    paths = data.draw(st.sets(st.sampled_from(sorted(stacks))))
    regions = [RegionRecord(tuple(path), 1, 1000 / len(paths), None, 0, 0) for path in paths]
    samples = [StackRecord(tuple(path), time_s) for path, time_s in stacks.items()]
    job = JobSummary([make_record(runtime_s=9, energy_j=1000, regions=regions, stacks=samples)])

    root = call_tree.build_tree(job)

    assert root.energy_j == pytest.approx(1000)
    assert sum(share for _, share in call_tree.self_shares(job)) == pytest.approx(1)
    assert {"".join(line.call.region.path) for line in call_tree.outline(root) if line.call.region} == paths


def test_ranks_with_no_record_on_a_node_that_has_one_are_no_missing_nodes():
    job = JobSummary([record(ranks=[2], rank_count=4, local_rank_count=4)])
    assert (job.missing.nodes, job.missing.ranks) == (0, 3)
