"""`hpctune simulate`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from hpctune.cli.options import Json
from hpctune.model.errors import HpctuneError


def _count(most: int, help: str) -> Any:
    return typer.Option(metavar="N", min=1, max=most, help=help)


def _percent(most: float, help: str) -> Any:
    return typer.Option(metavar="PERCENT", min=0, max=most, help=help)


def simulate(
    table: Annotated[
        Path | None,
        typer.Argument(
            metavar="TABLE",
            help="A table with the columns workload, core_mhz, uncore_mhz, time_s and energy_j.",
        ),
    ] = None,
    surfaces: Annotated[
        str,
        typer.Option(
            metavar="dense|rugged|gpu", help="The built-in workloads to use when no table is given."
        ),
    ] = "dense",
    workload: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this workload; may be repeated.")
    ] = None,
    together: Annotated[
        bool, typer.Option("--together", help="Run a machine's workloads as parts of one job.")
    ] = False,
    policy: Annotated[
        str,
        typer.Option(
            metavar="guarded|paper|static|monitor", help="How clocks are chosen: see `hpctune run --help`."
        ),
    ] = "guarded",
    max_slowdown: Annotated[float, _percent(1000, "How much longer the whole job may take.")] = 5.0,
    power_cap: Annotated[
        float | None,
        typer.Option(
            metavar="WATTS", help="Hold a node's mean power under this, in place of --max-slowdown."
        ),
    ] = None,
    objective: Annotated[
        str, typer.Option(metavar="energy|edp|ed2p", help="Minimise energy, energy × time or energy × time².")
    ] = "energy",
    nodes: Annotated[int, _count(4096, "Nodes in the job. All wait for the slowest.")] = 1,
    agents: Annotated[int, _count(4096, "Nodes that run the policy; the others copy their settings.")] = 32,
    windows: Annotated[int, _count(100_000, "Length of a run, in measurements of each workload.")] = 300,
    runs: Annotated[
        int, _count(100, "Runs in a row, each learning from the one before. Shows the last.")
    ] = 1,
    noise: Annotated[float, _percent(50, "Noise in each measured time; power has half as much.")] = 2.0,
    outliers: Annotated[float, _percent(100, "Share of measurements that take 10% to 100% longer.")] = 0.0,
    drift: Annotated[float, _percent(50, "How far the job's speed drifts over time.")] = 0.0,
    message_loss: Annotated[
        float, _percent(100, "Share of the nodes' messages that are lost. As many come late.")
    ] = 1.0,
    switch_ms: Annotated[
        float, typer.Option(metavar="MS", min=0, max=1000, help="Time lost at each change of clocks.")
    ] = 0.0,
    restart: Annotated[
        str,
        typer.Option(
            metavar="discard|continue|reuse", help="What a run does with what earlier runs learned."
        ),
    ] = "continue",
    alpha: Annotated[float, typer.Option(metavar="RATE", help="The learning rate of --policy paper.")] = 0.1,
    gamma: Annotated[
        float, typer.Option(metavar="RATE", help="The discount factor of --policy paper.")
    ] = 0.5,
    epsilon: Annotated[
        float, typer.Option(metavar="RATE", help="The share of random moves under --policy paper.")
    ] = 0.25,
    core_mhz: Annotated[
        int | None,
        typer.Option(metavar="MHZ", help="The cores' clock for --policy static, or where paper starts."),
    ] = None,
    uncore_mhz: Annotated[
        int | None, typer.Option(metavar="MHZ", help="The uncore's clock, likewise.")
    ] = None,
    gpu_mhz: Annotated[int | None, typer.Option(metavar="MHZ", help="The GPUs' clock, likewise.")] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar=".|,", help="The table's decimal mark, where that is unclear.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Seed of the random choices.")] = 0,
    as_json: Json = False,
) -> None:
    """Simulate the tuning of a job, to try options before real runs.

    The job's time and energy at each clock come from a built-in model, or from a table such as
    `hpctune doctor --sweep` writes. The uncore is the processor's shared cache and memory links.
    """
    from threadpoolctl import threadpool_limits

    from hpctune.model.settings import Setting
    from hpctune.policies.options import PolicyOptions
    from hpctune.simulation import study
    from hpctune.simulation.scenario import Conditions
    from hpctune.simulation.tables import read_workloads
    from hpctune.views.simulation import report_study

    if power_cap is not None and not 0 < power_cap <= 100_000:
        raise HpctuneError("--power-cap is in watts for each node: give a number above 0, up to 100000.")
    given = Setting(core=core_mhz, uncore=uncore_mhz, gpu=gpu_mhz)
    options = PolicyOptions(
        name=policy,
        max_slowdown_percent=max_slowdown,
        power_cap_w=power_cap,
        objective=objective,
        alpha=alpha,
        gamma=gamma,
        epsilon=epsilon,
        start=given,
        restart=restart,
        seed=seed,
        fixed=given,
    )
    conditions = Conditions(
        turns=windows,
        nodes=nodes,
        agents=agents,
        noise=noise / 100,
        outlier_chance=outliers / 100,
        drift=drift / 100,
        switch_s=switch_ms / 1000,
        message_loss=message_loss / 100,
        seed=seed,
    )
    if surfaces not in study.MODELS:
        raise HpctuneError(f"unknown --surfaces {surfaces!r}: use {' or '.join(study.MODELS)}.")
    known = read_workloads(table, decimal) if table else study.MODELS[surfaces]()
    if missing := set(workload or ()) - {each.name for each in known}:
        raise HpctuneError(f"there is no workload {min(missing)!r}: give one such as {known[0].name!r}.")
    picked = [each for each in known if not workload or each.name in workload]
    jobs = study.one_job_per_machine(picked) if together else study.one_job_each(picked)
    with threadpool_limits(1):  # the matrices are small, and threads only get in each other's way
        report_study(jobs, options, conditions, runs, as_json)
