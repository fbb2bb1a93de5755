"""Small jobs for the tuner's tests."""

import random
from functools import cache
from typing import get_args

from hpctune.model import events
from hpctune.model.account import job_saving
from hpctune.model.settings import Axis, Grid, Setting
from hpctune.policies.choose import make_policy
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.cluster import ModelledNode
from hpctune.simulation.job import run_job
from hpctune.simulation.scenario import Conditions, Fault, FaultKind, ModelledRegion
from hpctune.simulation.surfaces import Surface, dense_surface

TOP = Setting(core=2400, uncore=3000)
SOLVE = ("main", "solve")


def grid_of(**steps):
    scopes = {"core": "cpu", "uncore": "package"}
    return Grid(tuple(Axis(name, tuple(mhz), scopes[name], 0.0) for name, mhz in steps.items() if mhz))


class DrivenNode(ModelledNode):
    """One control core, told by hand of noiseless visits on `surface`."""

    def __init__(self, grid, surface=None, ranks=1, stored=(), **options):
        super().__init__(0, grid, Conditions(ranks_per_node=ranks))
        self.policy = make_policy(PolicyOptions(**options), grid, True, list(stored))
        self.control.use(self.policy)
        self.surface, self.now_s, self.ranks = surface or coarse(0), 0.0, range(ranks)
        self.tell([events.RankSeen(rank, frozenset({rank}), rank) for rank in self.ranks], 0.0)

    def visit(self, count=1, unit=events.VISIT, work=1, waits=0.0):
        for _ in range(count):
            start_s = self.now_s
            self.tell([events.RegionEntered(rank, start_s, SOLVE) for rank in self.ranks], start_s)
            self.tell([], start_s + self.grid.switch_s)
            time, watts = self.surface.points[self.surface.granted(self.setting(0))]
            self.now_s, self.energy_j = start_s + time / 2, self.energy_j + watts * time / 2
            windows = [
                events.Window(rank, SOLVE, unit, start_s, self.now_s, work, waits) for rank in self.ranks
            ]
            self.tell([*windows, events.Beat()], self.now_s)

    def wait(self, seconds):
        for _ in range(2 * seconds):
            self.now_s, self.energy_j = self.now_s + 0.5, self.energy_j + 100
            self.tell([events.Beat()], self.now_s)

    def results(self):
        return self.control.results(self.now_s)

    def saving(self):
        return job_saving([(self.results()[0], 0.0)])

    def export(self):
        return self.policy.export()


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
    """The regions and conditions of a job of about 45 s, in which one to three things go wrong."""
    chance = random.Random(seed)
    kinds = chance.sample(get_args(FaultKind), chance.choice([1, 1, 2, 3]))
    needs_others = bool({"lost", "late", "unlike"} & set(kinds))
    nodes = chance.choice([2, 2, 3] if needs_others else [1, 1, 2])
    shares = chance.sample([0, 0.3, 0.7, 1], chance.choice([1, 1, 2]))
    window_s = chance.choice([None, None, 0.25])
    regions = [region(share, f"part {share}", window_s=window_s) for share in shares]
    return regions, Conditions(
        turns=chance.randint(60, 120) // len(regions),
        nodes=nodes,
        noise=chance.choice([0.005, 0.02, 0.04]),
        outlier_chance=chance.choice([0, 0.03]),
        jump=chance.choice([0, 0.15]),
        overhead=chance.choice([0, 0.01]),
        faults=tuple(Fault(kind, chance.uniform(0.05, 0.9), chance.randrange(nodes)) for kind in kinds),
        seed=seed,
    )
