"""Policies by name."""

from collections.abc import Callable

from hpctune.model.errors import HpctuneError
from hpctune.policies.guarded.policy import GuardedPolicy
from hpctune.policies.options import NodeContext, PolicyOptions
from hpctune.policies.paper import PaperPolicy
from hpctune.policies.policy import Policy
from hpctune.policies.static import StaticPolicy
from hpctune.store.learned_records import Learned
from hpctune.store.records import Grid

POLICIES: dict[str, Callable[[PolicyOptions, Grid, NodeContext, Learned], Policy]] = {
    "guarded": GuardedPolicy,
    "paper": PaperPolicy,
    "static": StaticPolicy,
    "monitor": lambda *_: Policy(),
}


def make_policy(options: PolicyOptions, grid: Grid, node: NodeContext, stored: Learned | None) -> Policy:
    """The policy for one node. `stored` is what earlier runs exported."""
    if options.name not in POLICIES:
        raise HpctuneError(f"unknown policy {options.name!r}: use {', '.join(POLICIES)}.")
    if stored is None or options.restart == "discard":
        stored = Learned()
    return POLICIES[options.name](options, grid, node, stored)
