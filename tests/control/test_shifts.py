"""A change of phase is noticed wherever it falls between two beats."""

import pytest

from hpctune.control.account.windows import SettingEffect, WindowLog
from hpctune.model.plan import Observation, PowerSpan
from hpctune.model.settings import OWN_SETTING, Setting
from tests.support.tuning import SOLVE

WINDOW_S, WINDOWS_PER_BEAT = 0.1, 20


def window(number, watts, setting=OWN_SETTING):
    span = PowerSpan(number * WINDOW_S, (number + 1) * WINDOW_S, setting, watts)
    return Observation(SOLVE, "0 0", "step", span.start_s, span.end_s, 1, 0, [(setting, 1.0)], [span], 0.0)


@pytest.mark.parametrize("first_changed", range(60, 80, 3))
def test_a_shift_in_power_is_found_once_and_never_dated_late(first_changed):
    log, shifts = WindowLog(window(0, 200)), []
    for number in range(120):
        log.add(
            window(number, 200 if number < first_changed else 180),
            OWN_SETTING,
            {OWN_SETTING: SettingEffect()},
        )
        if (number + 1) % WINDOWS_PER_BEAT == 0 and (shift := log.take_shift()):
            shifts.append(shift)
            log.forget_shifts()

    (shift,) = shifts
    assert (shift.kind, shift.ratio) == ("power", pytest.approx(0.9))
    assert round(shift.since_s / WINDOW_S) in (first_changed - 1, first_changed)


def test_lowering_a_waiting_rank_is_no_shift_when_the_base_changes_later():
    """The first base's effect was measured before the rank was lowered, and the second's after."""
    first, second = Setting(core=2000), Setting(core=1900)
    effects = {OWN_SETTING: SettingEffect(), first: SettingEffect(1, -10), second: SettingEffect(1, -45)}
    log = WindowLog(window(0, 190, first))
    for number in range(120):
        if number == 40:
            log.forget_power()
        base, watts = (first, 190) if number < 40 else (first, 160) if number < 80 else (second, 155)
        log.add(window(number, watts, base), base, effects)

    assert log.take_shift() is None
