from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.model.tree import FAN_OUT, depth_of, has_children, parent_of
from hpctune.policies.choose import make_policy
from hpctune.policies.options import NodeContext, PolicyOptions
from hpctune.policies.policy import Letter
from hpctune.simulation import cluster, job
from hpctune.model.settings import Grid
from hpctune.model.settings import Setting
from tests.support.tuning import TOP, chosen, coarse, region, run

SOLVE = ("main", "solve")


@pytest.fixture
def clusters(monkeypatch):
    """The modelled clusters of this test's runs, each with the letters posted in it."""
    made = []

    class Watched(cluster.Cluster):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.letters = []
            made.append(self)

        def _post(self, sender, letter, now_s):
            self.letters.append((sender, letter))
            super()._post(sender, letter, now_s)

    monkeypatch.setattr(job, "Cluster", Watched)
    return made


def tuned_nodes(modelled):
    return [
        a.index for a in modelled.agents if a.policy.request(a.ranks[0], SOLVE, 0) not in (Setting(), TOP)
    ]


def test_the_tree_is_shallow_and_narrow():
    parents = [parent_of(node) for node in range(1, 4096)]

    assert depth_of(4095) == 4 and parents.count(0) == FAN_OUT
    assert set(parents) == {node for node in range(4096) if has_children(node, 4096)}


def test_the_saving_survives_scale_where_the_published_learner_loses_it():
    large = {"nodes": 4096, "agents": 12}
    guarded, paper = run(region(1), **large), run(region(1), options={"name": "paper"}, **large)

    assert guarded.saving_percent > 0.9 * run(region(1)).saving_percent
    assert guarded.slowdown_percent < 5 < paper.slowdown_percent
    assert paper.saving_percent < guarded.saving_percent / 2
    assert guarded.outcome.nodes_pooled == 12
    assert guarded.outcome.saving.percent == pytest.approx(guarded.saving_percent, abs=1)


def test_one_letter_in_ten_may_be_lost_and_another_late():
    result = run(region(1), nodes=12, message_loss=0.1, windows=200)

    assert result.slowdown_percent < 5 and result.saving_percent > 12


def test_the_leader_handles_no_more_letters_or_bytes_in_a_larger_job(clusters):
    loads = []
    for nodes in (10, 80):
        run(region(1), nodes=nodes, agents=nodes, windows=24, message_loss=0)
        own = [letter for sender, letter in clusters[-1].letters if 0 in (sender, letter.node)]
        loads.append((len(own), sum(len(msgspec.msgpack.encode(letter.body)) for letter in own)))

    assert loads[1][0] < 1.2 * loads[0][0] and loads[1][1] < 1.5 * loads[0][1]


def test_without_the_leader_the_others_go_back_to_their_defaults(clusters):
    result = run(region(0), nodes=4, windows=90, silenced=(0,))

    assert set(tuned_nodes(clusters[0])) <= {0}
    assert result.slowdown_percent < 5 and result.saving_percent > 2


def test_a_leader_that_hears_nobody_changes_nothing_and_says_so():
    result = run(region(0), nodes=2, windows=40, message_loss=1)

    assert list(result.seconds_at[0]) == [TOP]
    assert "no other node" in result.outcome.remark


def test_nodes_below_a_dead_one_find_the_leader(clusters):
    run(region(0), nodes=12, windows=90, silenced=(1,))

    assert tuned_nodes(clusters[0]) == [0, *range(2, 12)]


def test_nodes_known_only_by_their_lowest_rank_find_the_leader(clusters, monkeypatch):
    monkeypatch.setattr(cluster, "_chosen_nodes", lambda *_: [0, 128, 256, 384])
    result = run(region(0), nodes=512, windows=90)

    assert tuned_nodes(clusters[0]) == [0, 128, 256, 384]
    assert result.outcome.nodes_pooled == 4


def test_a_node_with_other_clocks_stays_at_its_defaults(clusters, monkeypatch):
    def odd_second(options, grid, node, stored):
        return make_policy(
            options, Grid(grid.core_mhz[1:], grid.uncore_mhz) if node.node_index == 1 else grid, node, stored
        )

    monkeypatch.setattr(cluster, "make_policy", odd_second)
    run(region(0), nodes=3, windows=60)

    assert tuned_nodes(clusters[0]) == [0, 2]


def test_a_node_that_waits_for_another_gets_a_lower_core_clock(clusters):
    result = run(replace(region(0), loads=(1, 0.4)), nodes=2, windows=150)

    assert chosen(result)["solve"].core_mhz == 2400
    assert clusters[0].agents[1].policy.outcome().maps[0].chosen.core_mhz <= 1500
    assert result.slowdown_percent < 5


@given(
    st.recursive(st.none() | st.floats() | st.sampled_from(["Down", "Up", 3]), st.lists), st.integers(0, 3)
)
def test_a_letter_that_makes_no_sense_is_dropped(body, sender):
    policy = make_policy(PolicyOptions(), coarse(0).grid, NodeContext(1, 20), None)

    assert not policy.receive(Letter(sender, {"v1": body}), 0) and not policy.receive(
        Letter(sender, {"v2": 1}), 0
    )
    assert not policy.tick(0.1, 10, 0)
    assert policy.request(0, SOLVE, 0.1) == Setting()
