"""What the account charges for time that its comparisons cannot see."""

import pytest

from hpctune.control.account.unmeasured import Unmeasured
from hpctune.control.account.windows import CAPS, PacedWindow
from hpctune.model.plan import Observation


@pytest.mark.parametrize(("seconds", "rebuilds"), [(0.06, 0), (0.18, 1)])
def test_a_slow_window_is_charged_for_all_its_time_over_the_cap_with_its_rebuilds(seconds, rebuilds):
    """Both windows hold five steps, and took a fifth longer than is usual for what they held."""
    observation = Observation(("loop",), "rank", "step", 0.0, seconds, 5, rebuilds, [], [], worst_loss=0.5)
    unmeasured = Unmeasured()
    unmeasured.add(PacedWindow(observation, pace=0.012, usual_pace=0.01, is_base=True))

    assert unmeasured.charge_s(0) == pytest.approx(seconds * (1 - CAPS[0] / 1.2))
