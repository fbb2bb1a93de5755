import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from hpctune.analysis import call_tree
from hpctune.analysis.advice import advise
from hpctune.analysis.job import Job
from hpctune.model.account import Estimate
from hpctune.model.outcome import Outcome
from hpctune.model.settings import Setting
from hpctune.store.records import RegionRecord, StackRecord, VirtualAccount
from hpctune.views import listings, units
from hpctune.views.summary import summary_lines
from tests.support.runs import COMPUTE, GRID, MEMORY, STARTED_UNIX_S, make_record, node_data, region_map


def record(node="n1", **options):
    return node_data(node, turns=1, **options)[0]


def saving(percent, low, high, maps=(), **fields):
    return Outcome(list(maps), Estimate(percent, low, high), **fields)


def test_energy_adds_up_and_time_runs_from_the_first_start_to_the_last_end():
    job = Job([record(ranks=(0, 1, 2)), record("n2", ranks=(3,), started_unix_s=STARTED_UNIX_S + 2)])
    assert (job.energy_j, job.runtime_s, job.rank_count) == (pytest.approx(3600), 12, 4)
    assert [(job.time_in(region), region.energy_j) for region in job.regions] == [(6, 2400), (4, 1200)]
    assert job.saved_j == pytest.approx((3600 + 50 * 20) / 9)


def test_a_pooled_saving_is_taken_once_and_separate_ones_are_weighted_by_energy():
    pooled = [record(outcome=saving(1, 0, 2)), record("n2", outcome=saving(7, 6, 8, nodes_pooled=2))]
    assert Job(pooled).saving == (Estimate(7, 6, 8), 2)

    small = record(outcome=saving(4, 0, 8), power_offset_w=0)
    large = record("n2", scale=3, outcome=saving(8, 4, 12), power_offset_w=0)
    estimate = Job([small, large]).saving.estimate
    assert (estimate.low, estimate.percent, estimate.high) == pytest.approx((3, 7, 11))


def test_an_unmetered_node_makes_the_energy_partial_and_the_saved_joules_unknown():
    job = Job([record(), record("n2", metered=False)])
    assert (job.energy_partial, job.saving.nodes, job.saved_j) == (True, 1, None)


def test_a_region_has_the_setting_that_most_ranks_chose():
    choices = [Setting(1200, 1200), Setting(1600, 1200), Setting(1600, 1200)]
    maps = [replace(region_map(COMPUTE, chosen), rank=rank) for rank, chosen in enumerate(choices)]
    compute, memory = Job([record(outcome=Outcome(maps))]).regions
    assert (compute.chosen, compute.map.rank, memory.chosen) == ((1600, 1200), 1, (None, None))


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"metered": False}, "no energy meter"),
        ({"policy": "monitor", "tuned": False, "outcome": Outcome()}, "monitor policy"),
        ({"tuned": False, "outcome": Outcome()}, "no rights"),
        ({"sampler": None, "stacks": [], "regions": [], "outcome": Outcome()}, "could not be sampled"),
        ({"regions": [], "outcome": Outcome()}, "too short"),
        ({"regions": [RegionRecord(COMPUTE, 1, 1, None, 0, 0)], "outcome": Outcome()}, "measure of work"),
        ({"outcome": Outcome()}, "too short"),
        ({"outcome": Outcome(), "policy": "paper"}, "no reference windows"),
        ({"outcome": saving(-0.4, -1, 0.2, [region_map(COMPUTE, GRID.default)])}, "compute-bound"),
        ({"outcome": saving(1, -1, 3, [region_map(MEMORY, Setting(1600, 2400))])}, "not certain"),
        ({"outcome": saving(-2, -3, -1, [region_map(MEMORY, Setting(1600, 2400))])}, "took more energy"),
    ],
)
def test_a_job_that_saved_nothing_is_told_why(options, why):
    assert why in advise(Job([record(**options)])).why


def test_a_sure_saving_needs_no_excuse_but_a_broken_bound_is_named():
    assert advise(Job([record()])).why is None
    assert "over the 0.5% bound" in advise(Job([record(max_slowdown_percent=0.5)])).next


def test_the_summary_says_what_it_covers_and_marks_every_simulated_figure():
    assert summary_lines([record(node_count=4, simulated=True)], "my run") == [
        "simulated: 1.80 kJ (0.000500 kWh) in 10.0 s, for CPU packages and DRAM on 1 of 4 nodes",
        "simulated: saved 10.0% (95% interval 8.0 to 12.0%), slowdown 2.0%",
        "details: hpctune report 'my run'",
    ]
    assert summary_lines([record(metered=False)], "r")[0] == "10.0 s, energy not measured"
    assert summary_lines([record(metered=False, simulated=True)], "r")[0].startswith("simulated: ")


def test_the_virtual_account_counts_unmetered_power_and_is_called_its_own():
    book = VirtualAccount(time_s=11, energy_j=700, untuned_time_s=10, untuned_energy_j=1000, unmetered_w=100)
    lines = summary_lines([record(simulated=True, virtual=book, outcome=Outcome())], "r")
    assert lines[1] == "simulated: saved 10.0%, slowdown 10.0%, by the virtual node's own account"


def test_the_summary_imports_nothing_heavy():
    script = "import sys, hpctune.views.summary, hpctune.store.run_folder.reader; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"rich", "numpy", "pyarrow", "pandas", "typer"} & set(loaded)


def test_outliers_stand_out_from_the_spread_and_from_the_median():
    def outliers(*powers_w):
        nodes = [make_record(f"n{n}", runtime_s=1, energy_j=power_w) for n, power_w in enumerate(powers_w)]
        return listings.outliers(Job(nodes))

    assert outliers(100, 101, 99, 100, 130, 60) == pytest.approx({"n5": -0.4, "n4": 0.3})
    assert outliers(100, 100, 100, 100, 103) == outliers(70, 85, 100, 115, 130) == outliers(100, 300) == {}


def test_a_stack_gets_the_energy_of_its_innermost_region():
    regions = [RegionRecord(("a",), 1, 10, None, 0, 0), RegionRecord(("a", "b"), 4, 80, None, 0, 0)]
    stacks = [
        StackRecord(tuple(path), time_s) for path, time_s in (("a", 1), ("ab", 1), ("abc", 3), ("z", 9))
    ]
    energies_j = call_tree.stack_energies(Job([make_record(energy_j=100, regions=regions, stacks=stacks)]))
    assert {"".join(path): j for path, j in energies_j.items()} == {"a": 10, "ab": 20, "abc": 60, "z": 10}


@given(st.dictionaries(st.text("abc", min_size=1, max_size=5), st.floats(0.01, 99), min_size=1), st.data())
def test_the_tree_keeps_all_energy_and_shows_every_region(stacks, data):
    paths = data.draw(st.sets(st.sampled_from(sorted(stacks))))
    regions = [RegionRecord(tuple(path), 1, 1000 / len(paths), None, 0, 0) for path in paths]
    samples = [StackRecord(tuple(path), time_s) for path, time_s in stacks.items()]
    job = Job([make_record(energy_j=1000, regions=regions, stacks=samples)])

    root = call_tree.build_tree(job)

    assert root.energy_j == pytest.approx(1000)
    assert sum(share for _, share in call_tree.self_shares(job)) == pytest.approx(1)
    assert {"".join(line.call.region.path) for line in call_tree.outline(root) if line.call.region} == paths


def test_figures_round_into_the_next_unit():
    assert [units.joules(j) for j in (None, 0, 0.0123, 999.6, 2.5e9)] == [
        "not measured", "0 J", "12.3 mJ", "1.00 kJ", "2.50 GJ",
    ]  # fmt: skip
    assert [units.duration(s) for s in (59.96, 119.96, 3599.7)] == ["60.0 s", "2 min 00 s", "1 h 00 min"]
