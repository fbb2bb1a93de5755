import pytest

from hpctune.control.node import NodeControl
from hpctune.model import events
from hpctune.model.settings import Grid


def test_a_region_that_is_recognised_late_has_the_time_that_the_timeline_gives_it():
    core = NodeControl(Grid(), {}, 0.0)
    core.handle(events.RankSeen(0, frozenset({0}), 0), 0.0)
    late = {4: events.RegionEntered(0, 1.0, ("read",)), 8: events.RegionEntered(0, 6.0, ("solve",))}
    for now_s in range(1, 11):
        core.handle(events.MeterRead(100.0 * now_s, 0.0), now_s)
        core.handle(events.Beat(), now_s)
        if now_s in late:
            core.handle(late[now_s], now_s)
    core.results(10.0)
    totals = {path[0]: (each.time_s, each.energy_j) for path, each in core.totals.regions.items()}
    assert totals == {"read": pytest.approx((5, 500)), "solve": pytest.approx((4, 400))}
