import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.model.settings import Setting
from hpctune.simulation.node_model import GRID, power, slowdown
from hpctune.simulation.oracle import best_fixed
from hpctune.simulation.scenario import ModelledRegion
from hpctune.simulation.surfaces import dense_surface


@given(
    st.sampled_from(GRID.axes[0].steps_mhz),
    st.sampled_from(GRID.axes[1].steps_mhz),
    st.floats(0, 1),
    st.floats(0, 1),
)
def test_lower_clocks_cost_time_and_save_power(core_mhz, uncore_mhz, memory_share, busy_share):
    setting = Setting(core=core_mhz, uncore=uncore_mhz)

    assert slowdown(Setting(), memory_share) == slowdown(GRID.top, memory_share) == pytest.approx(1)
    assert 1 - 1e-9 <= slowdown(setting, memory_share) <= 2.2
    assert 0 < sum(power(setting, memory_share, busy_share)) <= sum(power(Setting(), memory_share)) + 1e-9


def test_the_two_kinds_of_region_want_opposite_settings():
    compute, memory = (best_fixed([ModelledRegion("r", (dense_surface(share),))], 5) for share in (0, 1))

    assert compute.settings == (Setting(core=2400, uncore=1200),)
    assert memory.settings == (Setting(core=1300, uncore=2100),)
