from hpctune.model.settings import Setting
from hpctune.views import units


def test_figures_round_into_the_next_unit():
    assert [units.joules(j) for j in (None, 0, 0.0123, 999.6, 2.5e9)] == [
        "not measured", "0 J", "12.3 mJ", "1.00 kJ", "2.50 GJ",
    ]  # fmt: skip
    assert [units.joules(j) for j in (1.73e-7, 4e-11, 3e12)] == ["173 nJ", "40.0 pJ", "3.00 TJ"]
    assert [units.watt_hours(j) for j in (2.056, 5.4e7)] == ["571 µWh", "15.0 kWh"]
    assert [units.duration(s) for s in (59.96, 119.96, 3599.7)] == ["60.0 s", "2 min 00 s", "1 h 00 min"]


def test_a_setting_names_its_axes():
    assert units.clocks(Setting(core=2400, gpu=1110)) == "core 2.4, gpu 1.11 GHz"
    assert units.clocks(Setting()) == "the node's own clocks"
