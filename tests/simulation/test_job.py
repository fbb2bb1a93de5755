from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.model.settings import Setting
from hpctune.simulation.oracle import best_fixed, best_per_region
from hpctune.simulation.scenario import ModelledRegion
from hpctune.simulation.surfaces import Surface
from tests.support.tuning import core_only, region, run

STEPS = core_only({2400: (1, 200), 2000: (1.04, 160), 1600: (1.1, 120)})
ROUGH = {"noise": 0.05, "outlier_chance": 0.1, "drift": 0.03, "turns": 30}


@pytest.mark.parametrize("nodes", [1, 5, 4096])
def test_a_fixed_setting_gives_the_tables_own_figures_whatever_the_luck(nodes):
    result = run(
        ModelledRegion("r", (STEPS,)),
        options={"name": "static", "fixed": Setting(core=1600)},
        nodes=nodes,
        **ROUGH,
    )

    assert result.slowdown_percent == pytest.approx(10)
    assert result.saving_percent == pytest.approx(100 * (1 - 1.1 * 120 / 200))


def test_each_switch_costs_its_time():
    model = {("main", "a"): Setting(core=2000), ("main", "b"): Setting(core=2400)}
    regions = ModelledRegion("a", (STEPS,)), ModelledRegion("b", (STEPS,))
    result = run(*regions, options={"name": "static", "tuning_model": model}, noise=0, switch_s=0.01, turns=5)

    assert result.slowdown_percent == pytest.approx(2 + 9 * 0.01 / 5 * 100)  # nine switches in 5 s


def test_the_noise_is_what_was_asked_for():
    cells = [
        run(
            ModelledRegion("r", (core_only({2400: (1, 200)}),)),
            options={"name": "paper"},
            turns=1,
            noise=0.05,
            seed=seed,
        )
        .outcome.maps[0]
        .cells[0]
        for seed in range(300)
    ]

    assert np.log([cell.time_s for cell in cells]).std() == pytest.approx(0.05, rel=0.15)
    assert np.log([cell.energy_j / cell.time_s for cell in cells]).std() == pytest.approx(0.025, rel=0.15)


def test_a_seed_repeats_a_run():
    first, again, other = (run(region(1), turns=30, nodes=3, seed=seed) for seed in (1, 1, 2))

    assert replace(first, learned=[]) == replace(again, learned=[])
    assert first.saving_percent != other.saving_percent


def test_a_gap_in_the_table_gets_the_nearest_faster_setting():
    cross = Surface(
        {
            Setting(core=pair[0], uncore=pair[1]): (1, 1)
            for pair in [(1200, 3000), (2300, 3000), (2300, 2100), (2300, 1200)]
        }
    )

    assert cross.granted(Setting(core=1200, uncore=2100)) == Setting(core=1200, uncore=3000)
    assert cross.granted(Setting(uncore=1200)) == Setting(core=2300, uncore=1200)
    assert cross.granted(Setting()) == Setting(core=2300, uncore=3000)


points = st.tuples(st.floats(0.9, 1.5), st.floats(50, 300))


@given(st.lists(st.tuples(points, points), min_size=1, max_size=4), st.sampled_from([0, 5, 20]))
def test_the_best_setting_per_region_is_the_best_of_all_combinations(slower, bound):
    tables = [{2400: (1, 200), 2000: middle, 1600: low} for middle, low in slower]
    regions = [ModelledRegion("r", (core_only(table),)) for table in tables]
    energies = [
        sum(time * watts for time, watts in choice)
        for choice in product(*(table.values() for table in tables))
        if sum(time for time, _ in choice) <= len(tables) * (1 + bound / 100 + 1e-12)
    ]

    best = best_per_region(regions, bound).saving_percent
    assert best == pytest.approx(100 * (1 - min(energies) / (200 * len(tables))), abs=1e-6)
    assert best >= best_fixed(regions, bound).saving_percent - 1e-9
