"""Small jobs for the tuner's tests."""

import random
from functools import cache
from typing import get_args

from hpctune.model.settings import Setting
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.job import run_job
from hpctune.simulation.scenario import Conditions, Fault, FaultKind, ModelledRegion
from hpctune.simulation.surfaces import Surface, dense_surface

TOP = Setting(core=2400, uncore=3000)


@cache
def coarse(memory_share):
    """The virtual node's model on a 5 × 7 grid, which is quick to plan over."""
    points = dense_surface(memory_share).points
    return Surface({s: point for s, point in points.items() if s["core"] % 300 == s["uncore"] % 300 == 0})


def region(memory_share, name="solve", **fields):
    return ModelledRegion(name, (coarse(memory_share),), **fields)


def core_only(points):
    """A surface from {core MHz: (time, watts)}."""
    return Surface({Setting(core=mhz): point for mhz, point in points.items()})


def run(*regions, stored=(), options=None, **conditions):
    return run_job(regions, PolicyOptions(**options or {}), Conditions(**conditions), stored)


def favourite(seconds_at):
    return max(seconds_at, key=seconds_at.get)


def chosen(result):
    return {region_map.path[-1]: region_map.chosen for region_map in result.outcome.maps}


def troubled_job(seed):
    """The regions and conditions of a job of about half a minute, in which one to three things go wrong."""
    chance = random.Random(seed)
    kinds = chance.sample(get_args(FaultKind), chance.choice([1, 1, 2, 3]))
    needs_others = bool({"lost", "late", "unlike"} & set(kinds))
    nodes = chance.choice([2, 2, 3] if needs_others else [1, 1, 2])
    shares = chance.sample([0, 0.3, 0.7, 1], chance.choice([1, 1, 2]))
    window_s = chance.choice([None, None, 0.25])
    regions = [region(share, f"part {share}", window_s=window_s) for share in shares]
    return regions, Conditions(
        turns=chance.randint(40, 90) // len(regions),
        nodes=nodes,
        noise=chance.choice([0.005, 0.02, 0.04]),
        outlier_chance=chance.choice([0, 0.03]),
        jump=chance.choice([0, 0.15]),
        overhead=chance.choice([0, 0.01]),
        faults=tuple(Fault(kind, chance.uniform(0.05, 0.9), chance.randrange(nodes)) for kind in kinds),
        seed=seed,
    )
