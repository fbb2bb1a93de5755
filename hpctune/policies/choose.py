"""Policies by name."""

from hpctune.model.errors import HpctuneError
from hpctune.model.settings import Grid
from hpctune.policies.options import PolicyOptions
from hpctune.policies.paper import PaperPolicy
from hpctune.policies.policy import Policy
from hpctune.policies.static import StaticPolicy
from hpctune.store.learned.records import Case


def make_policy(options: PolicyOptions, grid: Grid, leads: bool, stored: list[Case]) -> Policy:
    """For one node, which `leads` if it is the job's first. `stored` is what earlier runs exported."""
    if options.restart == "discard":
        stored = []
    match options.name:
        case "guarded":
            from hpctune.policies.guarded.tuner import GuardedTuner  # Only this one needs numpy.

            return GuardedTuner(options, grid, stored)
        case "paper":
            return PaperPolicy(options, grid, leads, stored)
        case "static":
            return StaticPolicy(options, grid, leads, stored)
        case "monitor":
            return Policy()
    raise HpctuneError(f"unknown policy {options.name!r}: use guarded, paper, static or monitor.")
