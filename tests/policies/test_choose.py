import pytest

from hpctune.model.errors import HpctuneError
from hpctune.policies.choose import POLICIES, make_policy
from hpctune.policies.options import NodeContext, PolicyOptions
from hpctune.policies.policy import Window
from hpctune.simulation.node_model import GRID
from hpctune.store.learned_records import Learned, QMap
from hpctune.model.settings import Grid
from hpctune.model.settings import Setting

A, B = ("main", "a"), ("main", "b")


def policy(name, grid=GRID, stored=None, **options):
    return make_policy(PolicyOptions(name, **options), grid, NodeContext(), stored)


def test_monitor_asks_for_nothing():
    assert policy("monitor").request(0, A, 0) == Setting()


def test_static_applies_the_model_and_else_the_fixed_clocks_on_the_grid():
    static = policy("static", fixed=Setting(2040, None), tuning_model={A: Setting(100, 1790)})

    assert static.request(0, A, 0) == (1200, 1800)
    assert static.request(0, B, 0) == static.request(0, None, 0) == (2000, 3000)
    assert [(m.path, m.chosen) for m in static.outcome().maps] == [(A, (1200, 1800)), (B, (2000, 3000))]


def test_static_with_nothing_given_applies_the_stored_choices():
    stored = Learned(GRID, q_maps=[QMap(A, 0, Setting(1300, 1300), Setting(1500, 2000), [])])

    assert policy("static", stored=stored).request(0, A, 0) == (1500, 2000)
    assert policy("static", stored=stored, restart="discard").request(0, A, 0) == GRID.default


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
        make_policy(PolicyOptions(**options), GRID, NodeContext(), None)


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("grid", [Grid(), Grid((2000,), ()), Grid((), (1000, 2000))])
def test_a_node_with_few_knobs_is_never_asked_for_others(name, grid):
    tuner = policy(name, grid)
    for turn in range(1, 20):
        asked = tuner.request(0, A, turn - 1)
        assert asked.core_mhz in (None, *grid.core_mhz) and asked.uncore_mhz in (None, *grid.uncore_mhz)
        tuner.observe(Window(0, A, turn, 1, 1, 100, grid.default))
        tuner.tick(turn, 100 * turn, 0)
    assert all(region_map.chosen.core_mhz == grid.default.core_mhz for region_map in tuner.outcome().maps)
