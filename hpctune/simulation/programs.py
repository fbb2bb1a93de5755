"""A wide family of made-up jobs, each of which breaks some assumption that a tuner might make."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from hpctune.model.settings import Setting
from hpctune.policies.choose import make_policy
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.cluster import MakePolicy
from hpctune.simulation.job import Result, run_job
from hpctune.simulation.scenario import Conditions, Episodes, ExtraSteps, ModelledRegion
from hpctune.simulation.surfaces import Surface, dense_surface, rugged_surface

WINDOW_S = 0.1
# What a live run has besides noise. The costs are those of docs/benchmarks/overhead.md.
LIVE = Conditions(
    found_after_s=3,
    start_up_s=0.5,
    overhead=0.003,
    interrupts_hz=20,
    meter_tick_s=0.001,
    warming=0.05,
    switch_s=0.0001,
)


@dataclass(frozen=True)
class ModelledProgram:
    regions: list[ModelledRegion]
    conditions: Conditions = LIVE
    earlier: list[ModelledRegion] | None = None  # a run before it, whose stored evidence it starts from


def draw_program(kind: str, seed: int, seconds: float | None = None) -> ModelledProgram:
    """Unless its length is given, it ends at any time from half a minute to three."""
    chance = random.Random(f"{kind} {seed}")
    program = KINDS[kind](chance)
    seconds = seconds or _between(chance, 30, 180)
    turn_s = sum(
        each.visit_s * (1 + each.extra.per_window * each.extra.seconds / WINDOW_S if each.extra else 1)
        for each in program.regions
    )
    noise = max(program.conditions.noise, _between(chance, 0.005, 0.05))
    conditions = replace(program.conditions, turns=round(seconds / turn_s), noise=noise, seed=seed)
    program = replace(program, conditions=conditions)
    return _with_short_steps(program) if program.regions[0].window_s and chance.random() < 0.5 else program


def _with_short_steps(program: ModelledProgram) -> ModelledProgram:
    """The same program, in windows that are half as long and therefore noisier."""

    def halved(region: ModelledRegion) -> ModelledRegion:
        extra = region.extra and replace(region.extra, per_window=region.extra.per_window / 2)
        return replace(region, window_s=WINDOW_S / 2, extra=extra)

    conditions = replace(program.conditions, noise=math.sqrt(2) * program.conditions.noise)
    earlier = program.earlier and list(map(halved, program.earlier))
    return ModelledProgram(list(map(halved, program.regions)), conditions, earlier)


def _between(chance: random.Random, low: float, high: float) -> float:
    return float(low * (high / low) ** chance.random())


def _surface(chance: random.Random, low: float = 0.0, high: float = 1.0) -> Surface:
    """Its memory share lies between the two."""
    return dense_surface(round(chance.uniform(low, high), 1))


def _loop(surface: Surface, name: str = "loop") -> ModelledRegion:
    return ModelledRegion(name, (surface,), visit_s=1.0, window_s=WINDOW_S)


def _opposites(chance: random.Random) -> tuple[Surface, Surface]:
    """Mostly a memory-bound one first, since that tempts a tuner to the lowest clocks."""
    memory, compute = _surface(chance, 0.8, 1), _surface(chance, 0, 0.2)
    return (memory, compute) if chance.random() < 0.75 else (compute, memory)


_QUIET = replace(LIVE, noise=0.0)


def _regions(chance: random.Random) -> ModelledProgram:
    window_s, spread = chance.choice([None, WINDOW_S]), chance.choice([0, 0, 0.1, 0.3])
    regions = [
        ModelledRegion(f"part {n}", (_surface(chance),), _between(chance, 0.15, 1), window_s, spread)
        for n in range(chance.randint(1, 4))
    ]
    return ModelledProgram(regions, _QUIET)


def _long_steps(chance: random.Random) -> ModelledProgram:
    usual, other = _opposites(chance)
    seconds, share = _between(chance, 0.15, 2), _between(chance, 0.03, 0.6)
    extra = ExtraSteps(other, share * WINDOW_S / seconds, seconds, chance.choice([0, 0.1, 0.7]))
    return ModelledProgram([replace(_loop(usual), extra=extra)], _QUIET)


def _rebuilds(chance: random.Random) -> ModelledProgram:
    usual, other = _opposites(chance)
    extra = ExtraSteps(
        other, _between(chance, 0.05, 1), _between(chance, 0.01, 0.08), 0.05, chance.random() < 0.5
    )
    return ModelledProgram(
        [replace(_loop(usual), extra=extra)], replace(_QUIET, growth=chance.uniform(0, 0.5))
    )


def _changing(chance: random.Random) -> ModelledProgram:
    usual, other = _opposites(chance)
    episodes = Episodes(
        other, _between(chance, 2, 150), chance.uniform(0.05, 0.6), chance.choice([1, 1, 0.7, 1.5])
    )
    return ModelledProgram([replace(_loop(usual), episodes=episodes)], _QUIET)


def _changing_unseen(chance: random.Random) -> ModelledProgram:
    """Power does not show the change."""
    program = _changing(chance)
    (loop,) = program.regions
    assert loop.episodes
    usual, other = loop.surfaces[0].points, loop.episodes.surface.points
    hidden = Surface({setting: (other[setting][0], usual[setting][1]) for setting in usual})
    return replace(program, regions=[replace(loop, episodes=replace(loop.episodes, surface=hidden))])


def _periodic(chance: random.Random) -> ModelledProgram:
    conditions = replace(_QUIET, wave=_between(chance, 0.03, 0.5), wave_s=_between(chance, 0.3, 30))
    return ModelledProgram([_loop(_surface(chance))], conditions)


def _drifting(chance: random.Random) -> ModelledProgram:
    conditions = replace(
        _QUIET,
        growth=chance.uniform(-0.3, 1),
        drift=chance.uniform(0, 0.05),
        jump=chance.choice([0, 0.15, 0.4]),
        outlier_chance=chance.choice([0, 0.03, 0.1]),
    )
    return ModelledProgram([_loop(_surface(chance))], conditions)


def _waiting(chance: random.Random) -> ModelledProgram:
    loads, move_s = (1.0, chance.uniform(0.3, 0.9)), _between(chance, 0.2, 100)
    conditions = replace(_QUIET, nodes=2) if chance.random() < 0.3 else replace(_QUIET, ranks_per_node=2)
    loop = replace(_loop(_surface(chance)), loads=loads, loads_move_s=move_s)
    return ModelledProgram([loop], conditions)


def _erratic(chance: random.Random) -> ModelledProgram:
    """Cliffs and ripples, or settings whose effects are unrelated to their neighbours'."""
    if chance.random() < 0.5:
        return ModelledProgram([_loop(rugged_surface(chance.randrange(1000)))], _QUIET)
    points = {
        Setting(core=mhz): (
            (2400 / mhz) ** chance.random() ** 2,
            120 + 100 * (mhz / 2400) ** chance.uniform(1, 4),
        )
        for mhz in range(1200, 2401, 100)
    }
    return ModelledProgram([_loop(Surface(points))], _QUIET)


def _clocks_apart(chance: random.Random) -> ModelledProgram:
    conditions = replace(
        _QUIET, nodes=chance.choice([2, 3]), clock_spread_s=chance.choice([0.05, 0.2, 1, 3600])
    )
    return ModelledProgram([_loop(_surface(chance, 0.4, 1))], conditions)


def _second_run(chance: random.Random) -> ModelledProgram:
    """The first run had another input, whose pace and power may look the same."""
    share = chance.choice([0.6, 0.8, 1.0])
    now = dense_surface(round(share - chance.choice([0.1, 0.2, 0.5]), 1))
    return ModelledProgram(
        [_loop(now)], replace(_QUIET, noise=chance.choice([0, 0.06])), [_loop(dense_surface(share))]
    )


KINDS: dict[str, Callable[[random.Random], ModelledProgram]] = {
    "several regions": _regions,
    "rare long steps": _long_steps,
    "frequent rebuilds": _rebuilds,
    "changing nature": _changing,
    "changing nature, same power": _changing_unseen,
    "periodic work": _periodic,
    "drift, jumps and outliers": _drifting,
    "ranks that wait in turn": _waiting,
    "erratic surfaces": _erratic,
    "clocks that differ": _clocks_apart,
    "an unlike second run": _second_run,
}


def run_program(program: ModelledProgram, options: PolicyOptions, make: MakePolicy = make_policy) -> Result:
    conditions, stored = program.conditions, []
    if program.earlier:
        first = replace(conditions, seed=conditions.seed + 2**32, noise=0.01, turns=40)
        stored = run_job(program.earlier, options, first, make=make).learned
    return run_job(program.regions, replace(options, seed=conditions.seed), conditions, stored, make)
