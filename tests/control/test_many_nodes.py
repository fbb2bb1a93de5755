from dataclasses import replace

import msgspec
import pytest

from hpctune.model import events
from hpctune.model.plan import FAN_OUT, depth_of, parent_of
from hpctune.simulation import cluster, job
from hpctune.simulation.scenario import Fault
from hpctune.store import codec
from tests.support.tuning import chosen, region, run


@pytest.fixture
def clusters(monkeypatch):
    """The modelled clusters of this test's runs, each with the messages posted in it."""
    made = []

    class Watched(cluster.Cluster):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.messages = []
            made.append(self)

        def _post(self, sender, message, now_s):
            self.messages.append((sender.number, message))
            super()._post(sender, message, now_s)

    monkeypatch.setattr(job, "Cluster", Watched)
    return made


def tuned_nodes(modelled):
    return [node.number for node in modelled.nodes if node.control.is_ready]


def test_the_tree_is_shallow_and_narrow():
    parents = [parent_of(node) for node in range(1, 4096)]

    assert depth_of(4095) == 3 and max(map(parents.count, set(parents))) == FAN_OUT


def test_the_saving_survives_scale_where_the_published_learner_loses_it():
    large = {"nodes": 4096, "agents": 12}
    many, one = ([run(region(1), seed=seed, **size) for seed in range(3)] for size in (large, {}))
    guarded, paper = many[0], run(region(1), options={"name": "paper"}, **large)

    assert guarded.saving_percent > 0.9 * one[0].saving_percent
    assert sum(each.saving_percent for each in many) > 0.9 * sum(each.saving_percent for each in one)
    assert guarded.slowdown_percent < 5 < paper.slowdown_percent
    assert paper.saving_percent < guarded.saving_percent / 2
    assert guarded.reported.energy.percent == pytest.approx(guarded.saving_percent, abs=1)


def test_one_message_in_ten_may_be_lost_and_another_late():
    result = run(region(1), nodes=12, message_loss=0.1, turns=200)

    assert result.slowdown_percent < 5 and result.saving_percent > 12


def test_the_leader_handles_no_more_messages_or_bytes_in_a_larger_job(clusters):
    loads = []
    for nodes in (20, 80):
        run(region(1), nodes=nodes, agents=nodes, turns=24, message_loss=0)
        own = [message for sender, message in clusters[-1].messages if 0 in (sender, message.node)]
        loads.append((len(own), sum(len(codec.encode(message.body)) for message in own)))

    assert loads[1][0] < 1.2 * loads[0][0] and loads[1][1] < 1.5 * loads[0][1]


def test_without_the_leader_the_others_go_back_to_their_defaults(clusters):
    result = run(region(0), nodes=4, turns=180, faults=(Fault("lost", 0.5, 0),))

    assert tuned_nodes(clusters[0]) == [0]
    assert result.slowdown_percent < 5 and result.saving_percent > 2


def test_a_leader_that_hears_nobody_claims_no_saving_for_the_others():
    result = run(region(0), nodes=2, turns=80, message_loss=1)

    assert [account.compared for account in result.accounts] == [True, False]
    assert result.slowdown_percent < 5
    assert result.reported.energy.low <= result.saving_percent <= result.reported.energy.high


def test_nodes_below_a_dead_one_find_the_leader(clusters):
    run(region(0), nodes=19, turns=60, faults=(Fault("lost", 0.2, 1),))

    assert tuned_nodes(clusters[0]) == [0, *range(2, 19)]


def test_a_node_with_other_clocks_stays_at_its_defaults(clusters):
    run(region(0), nodes=3, turns=60, faults=(Fault("unlike", 0, 1),))

    assert tuned_nodes(clusters[0]) == [0, 2]


def test_a_node_that_waits_for_another_gets_a_lower_core_clock(clusters):
    result = run(replace(region(0), loads=(1, 0.4)), nodes=2, turns=150)

    assert chosen(result)["solve"]["core"] == 2400
    assert (
        clusters[0].nodes[1].control.totals.tuned_s > 0
        and result.saving_percent > run(region(0), nodes=2, turns=150).saving_percent + 2
    )
    assert result.slowdown_percent < 5


def test_a_large_job_is_charged_the_longest_interruption_of_any_node():
    one_in_fifty = (0.001,) * 49 + (0.02,)
    result = run(region(0.7), nodes=4096, agents=4, recorded_overhead=one_in_fifty)

    assert result.accounts[0].overhead_s / result.seconds > 0.015
    assert result.slowdown_percent < 5


def test_a_region_that_the_first_node_never_runs_is_planned_from_another_nodes_windows(clusters, monkeypatch):
    tell = cluster.ModelledNode.tell

    def tell_of_another_region(node, news, now_s):
        renamed = [
            msgspec.structs.replace(event, region=("main", "serve"))
            if node.number and isinstance(event, events.Window | events.RegionEntered)
            else event
            for event in news
        ]
        return tell(node, renamed, now_s)

    monkeypatch.setattr(cluster.ModelledNode, "tell", tell_of_another_region)
    result = run(region(0, visit_s=1, window_s=0.1), nodes=2, turns=120, noise=0.005)

    assert set(chosen(result)) == {"solve", "serve"}
    assert result.slowdown_percent < 5 and result.saving_percent > 8
