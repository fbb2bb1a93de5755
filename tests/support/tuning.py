"""Small jobs for the tuner's tests."""

from functools import cache

from hpctune.policies.options import PolicyOptions
from hpctune.simulation.job import run_job
from hpctune.simulation.scenario import Conditions, Region
from hpctune.simulation.surfaces import Surface, dense_surface
from hpctune.model.settings import Setting

TOP = Setting(2400, 3000)


@cache
def coarse(memory_share):
    """The virtual node's model on a 5 × 7 grid, which is quick to plan over."""
    points = dense_surface(memory_share).points
    return Surface(
        {s: point for s, point in points.items() if s.core_mhz % 300 == 0 and s.uncore_mhz % 300 == 0}
    )


def region(memory_share, name="solve", **fields):
    return Region(name, (coarse(memory_share),), **fields)


def core_only(points):
    """A surface from {core MHz: (time, watts)}."""
    return Surface({Setting(mhz, None): point for mhz, point in points.items()})


def run(*regions, stored=None, options=None, **conditions):
    return run_job(regions, PolicyOptions(**options or {}), Conditions(**conditions), stored)


def favourite(seconds_at):
    return max(seconds_at, key=seconds_at.get)


def chosen(result):
    return {region_map.path[-1]: region_map.chosen for region_map in result.outcome.maps}
