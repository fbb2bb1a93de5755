from hpctune.analysis.job import JobSummary
from hpctune.model.outcome import Cell, Fit, Outcome, RegionMap
from hpctune.model.settings import Setting
from hpctune.views.report.heat_map import heat_maps, legend
from tests.support.runs import COMPUTE, node_data


def drawn(learned=None, max_columns=11):
    options = {"outcome": Outcome([learned])} if learned else {}
    heat = heat_maps(JobSummary([node_data(turns=1, **options)[0]]), max_columns)[0]
    rows = {label: [s and f"{s.shade}:{s.energy}{s.mark}" for s in squares] for label, squares in heat.rows}
    return heat, rows


def test_a_map_of_plain_means_shows_visits_energy_the_path_and_the_choice():
    heat, rows = drawn()
    assert (heat.corner, heat.columns) == ("core \\ uncore", ["1.2", "1.8", "2.4"])
    assert rows == {"2.4": ["3:85*", None, "0:100↓"], "2.0": [None, "2:90↖", "1:95←"]}
    assert "plain means" in heat.caption and "arrow" in legend([heat])


def test_a_fitted_map_agrees_with_its_choice_and_shows_doubt():
    fits = {2400: (1, 1, 0), 2200: (0.96, 1.01, 0.08), 2000: (0.9, 1.03, 0.012), 1200: (0.85, 1.2, 0.02)}
    # By its own few measurements the choice is the worst of all.
    cells = [
        Cell(Setting(core=mhz), 4, 130 if mhz == 2000 else 100, 1, Fit(*fit)) for mhz, fit in fits.items()
    ]
    heat, rows = drawn(RegionMap(COMPUTE, None, Setting(core=2000), cells, [cell.setting for cell in cells]))
    assert rows == {"": ["3:85!", "3:90*", "3:96?", "3:100"]}
    assert heat.caption.startswith(
        "Chose core 2.0 GHz: 90.0 ±1.2% of the energy and 103.0% of the time, from 4 measurements."
    )
    assert "! takes less energy than the choice, but more time" in legend([heat])
    assert "arrow" not in legend([heat])


def test_one_axis_runs_along_the_top_and_the_choice_survives_a_narrow_screen():
    cells = [Cell(Setting(gpu=mhz), mhz, mhz / 10, 1.0) for mhz in range(1000, 4001, 100)]
    heat, rows = drawn(RegionMap(COMPUTE, None, Setting(gpu=1000), cells), max_columns=3)
    assert (heat.corner, heat.columns) == ("gpu", ["1.0", "3.9", "4.0"])
    assert rows == {"": ["0:25*", "3:98", "3:100"]}
    assert "28 little-tried columns left out" in heat.caption


def test_a_third_axis_has_its_place():
    top, low = Setting(core=2400, uncore=3000, fabric=900), Setting(core=2400, uncore=1200, fabric=500)
    heat, rows = drawn(RegionMap(COMPUTE, None, low, [Cell(top, 1, 10, 1), Cell(low, 1, 8, 1)]))
    assert (heat.corner, heat.columns) == ("core, uncore \\ fabric", ["0.5", "0.9"])
    assert rows == {"2.4, 3.0": [None, "3:100"], "2.4, 1.2": ["3:80*", None]}


def test_a_choice_that_was_never_tried_says_so():
    tried = Cell(Setting(core=2400, uncore=3000), 5, 9.0, 1.0)
    heat, rows = drawn(RegionMap(COMPUTE, None, Setting(core=2200, uncore=2800), [tried]))
    assert rows == {"2.4": [None, "3:100"], "2.2": ["0:*", None]}
    assert "never tried itself" in heat.caption
