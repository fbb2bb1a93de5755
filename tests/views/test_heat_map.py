from hpctune.analysis.job import Job
from hpctune.model.outcome import Cell, Outcome, RegionMap
from hpctune.model.settings import Setting
from hpctune.views.heat_map import heat_maps
from tests.support.runs import COMPUTE, node_data


def drawn(learned=None, max_columns=11):
    options = {"outcome": Outcome([learned])} if learned else {}
    heat = heat_maps(Job([node_data(turns=1, **options)[0]]), max_columns)[0]
    rows = {label: [s and f"{s.shade}:{s.energy}{s.mark}" for s in squares] for label, squares in heat.rows}
    return heat, rows


def test_the_map_shows_visits_energy_the_path_and_the_choice():
    heat, rows = drawn()
    assert heat.columns == ["1.2", "1.8", "2.4"]
    assert rows == {"2.4": ["3:85*", None, "0:100↓"], "2.0": [None, "2:90↖", "1:95←"]}
    assert "2.4/2.4 > 2.0/2.4 > 2.0/1.8 > 2.4/1.2" in heat.caption


def test_one_knob_runs_along_the_top_and_the_choice_survives_a_narrow_screen():
    cells = [Cell(Setting(mhz), mhz, mhz / 10, 1.0) for mhz in range(1000, 4001, 100)]
    heat, rows = drawn(RegionMap(COMPUTE, None, Setting(1000), cells), max_columns=3)
    assert (heat.corner, heat.columns) == ("core", ["1.0", "3.9", "4.0"])
    assert rows == {"": ["0:25*", "3:98", "3:100"]}
    assert "28 little-visited columns left out" in heat.caption


def test_a_choice_that_was_never_tried_has_its_place_and_no_energy():
    _, rows = drawn(RegionMap(COMPUTE, None, Setting(2200, 2800), [Cell(Setting(2400, 3000), 5, 9.0, 1.0)]))
    assert rows == {"2.4": [None, "3:100"], "2.2": ["0:*", None]}
