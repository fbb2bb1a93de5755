"""Makes the node's policy, with what earlier runs learned and a line to the other nodes."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hpctune.config.run_options import RunOptions
from hpctune.config.site import read_site
from hpctune.model.errors import HpctuneError
from hpctune.policies.options import NodeContext, PolicyOptions
from hpctune.policies.policy import Policy
from hpctune.protocol.messages import Program
from hpctune.slurm.placement import Placement
from hpctune.store import learned
from hpctune.model.settings import Grid
from hpctune.model.settings import Setting

if TYPE_CHECKING:
    from hpctune.protocol.peers import Peers


class Tuner(NamedTuple):
    policy: Policy
    peers: "Peers | None" = None


def needs_program(options: RunOptions) -> bool:
    """Given frequencies apply from the start. Anything else waits to know which program runs."""
    return options.policy != "static" or not (options.core_mhz or options.uncore_mhz or options.tuning_model)


def node_context(placement: Placement, ranks: list[int]) -> NodeContext:
    if placement.node_index is not None and placement.node_count is not None:
        return NodeContext(placement.node_index, placement.node_count, tuple(ranks))
    if placement.size is None or len(ranks) >= placement.size:
        return NodeContext(0, 1, tuple(ranks))
    return NodeContext(min(ranks), placement.size, tuple(ranks))


def make_tuner(
    options: RunOptions,
    grid: Grid,
    node: NodeContext,
    program: Program | None,
    cpu_model: str,
    run: tuple[Path, str],
    notify: Callable[[str], None],
) -> Tuner:
    """Slow: it imports numpy and reads the shared file system. `run` is the run's folder and id."""
    from hpctune.policies.choose import make_policy

    stored = None
    try:
        if program and options.restart != "discard":
            stored = learned.load(program.build_id, cpu_model)
    except HpctuneError as error:
        notify(f"starting without the maps of earlier runs: {error}")
    given = Setting(options.core_mhz, options.uncore_mhz)
    choices = PolicyOptions(
        name=options.policy,
        max_slowdown_percent=options.max_slowdown,
        objective=options.objective,
        alpha=options.alpha,
        gamma=options.gamma,
        epsilon=options.epsilon,
        start=given,
        restart=options.restart,
        seed=random.getrandbits(31) if options.seed is None else options.seed,
        fixed=given,
        tuning_model=learned.read_tuning_model(Path(options.tuning_model)) if options.tuning_model else {},
    )
    policy = make_policy(choices, grid, node, stored)
    if options.policy != "guarded" or node.node_count == 1:
        return Tuner(policy)
    from hpctune.protocol.peers import Peers

    return Tuner(policy, Peers(*run, node.node_index, node.node_count, read_site()))
