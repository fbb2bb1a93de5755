import pytest

from hpctune.model.errors import HpctuneError
from hpctune.model.settings import Setting
from hpctune.policies.choose import make_policy
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.node_model import GRID
from hpctune.store.learned.records import Case, QMap
from tests.support.tuning import DrivenNode, grid_of

A, B = ("main", "a"), ("main", "b")


def policy(name, stored=(), **options):
    return make_policy(PolicyOptions(name, **options), GRID, True, list(stored))


def test_monitor_asks_for_nothing():
    assert policy("monitor").request(0, A, 0) == Setting()


def test_static_applies_the_model_and_else_the_fixed_clocks_on_the_grid():
    static = policy("static", fixed=Setting(core=2040), tuning_model={A: Setting(core=100, uncore=1790)})

    assert static.request(0, A, 0) == Setting(core=1200, uncore=1800)
    assert static.request(0, B, 0) == static.request(0, None, 0) == Setting(core=2000, uncore=3000)
    assert [(m.path, m.chosen["core"]) for m in static.outcome(0.0).maps] == [(A, 1200), (B, 2000)]


def test_static_with_nothing_given_applies_the_stored_choices():
    stored = [
        Case("a", q_maps=[QMap(A, 0, Setting(core=1300, uncore=1300), Setting(core=1500, uncore=2000), [])])
    ]

    assert policy("static", stored=stored).request(0, A, 0) == Setting(core=1500, uncore=2000)
    assert policy("static", stored=stored, restart="discard").request(0, A, 0) == GRID.top


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"name": "fast"}, "guarded"),
        ({"objective": "speed"}, "ed2p"),
        ({"restart": "again"}, "reuse"),
        ({"max_slowdown_percent": float("nan")}, "--max-slowdown"),
        ({"epsilon": 25}, "--epsilon"),
    ],
)
def test_a_bad_option_is_named(options, named):
    with pytest.raises(HpctuneError, match=named):
        make_policy(PolicyOptions(**options), GRID, True, [])


@pytest.mark.parametrize("name", ["guarded", "paper", "static", "monitor"])
@pytest.mark.parametrize("steps", [{"core": (2400,)}, {"uncore": (1200, 3000)}])
def test_a_node_with_few_knobs_is_never_asked_for_others(name, steps):
    node = DrivenNode(grid_of(**steps), name=name)
    for _ in range(20):
        node.visit()
        assert all(mhz in steps[axis] for axis, mhz in node.control.ranks[0].asked.items())
