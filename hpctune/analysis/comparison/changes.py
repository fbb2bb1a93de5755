"""Two groups of repeated runs: how far they differ, and whether hpctune's own claim agrees.

The result names no user, host, folder or program, so that a site can pass it on.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from statistics import fmean, variance

from msgspec import Struct
from scipy import stats

from hpctune import __version__
from hpctune.analysis.comparison.cautions import STOPPED_EARLY, UNSEEN_STATUS, may_have_stopped_early
from hpctune.analysis.comparison.repeats import INDEPENDENT, SLURM, Repeat
from hpctune.model.errors import HpctuneError

EQUAL_WORK = 1.05  # the most work of any run against the least


class Change(Struct, frozen=True):
    """In percent of the baseline. One run on a side gives no interval."""

    percent: float
    low: float | None = None
    high: float | None = None


class RunFigures(Struct, frozen=True):
    time_s: float
    energy_j: float | None
    work: float | None


class GroupComparison(Struct, kw_only=True):
    version: int = 1
    hpctune: str = __version__
    simulated: bool
    cpu_model: str
    node_count: int
    runs: list[RunFigures]
    against: list[RunFigures]
    paired: bool  # they took turns, so each run is set against its neighbour
    per_unit_of_work: bool
    time: Change
    energy: Change | None
    meter: str | None
    meter_is_independent: bool
    claimed_saving: Change | None
    claim_agrees: bool | None
    cautions: list[str]


def compare_groups(given: list[Repeat], given_baseline: list[Repeat]) -> GroupComparison:
    runs, baseline = ([repeat for repeat in side if repeat.is_sound] for side in (given, given_baseline))
    both = runs + baseline
    if not (runs and baseline):
        raise HpctuneError(
            "each side needs a run that finished with status 0, and was not stopped or suspended."
        )
    if any(may_have_stopped_early(repeat.job, (other.job for other in both)) for repeat in both):
        raise HpctuneError(STOPPED_EARLY)
    if len({repeat.job.simulated for repeat in both}) > 1:
        raise HpctuneError("some of these runs are simulated and some are not: compare one kind.")
    if {(r.start_unix_s, r.time_s) for r in runs} & {(r.start_unix_s, r.time_s) for r in baseline}:
        raise HpctuneError("a run is on both sides of --against: name it once.")
    unit = next((unit for unit in baseline[0].work if all(unit in repeat.work for repeat in both)), None)
    amounts = [repeat.work[unit] for repeat in both] if unit else [1.0]
    per_work = max(amounts) > EQUAL_WORK * min(amounts)
    meter, energy_j = _meter(both)
    paired = _took_turns(runs, baseline)

    def change(figure: Callable[[Repeat], float | None]) -> Change:
        a, b = (
            [math.log((figure(r) or math.nan) / (r.work[unit] if unit and per_work else 1)) for r in side]
            for side in (runs, baseline)
        )
        return _change(a, b, paired)

    def figures(side: list[Repeat]) -> list[RunFigures]:
        return [RunFigures(r.time_s, energy_j(r), r.work.get(unit or "")) for r in side]

    energy, claim = change(energy_j) if meter else None, _claim(runs)
    is_baseline_untuned = not any(repeat.claim or repeat.job.changed_clocks for repeat in baseline)
    return GroupComparison(
        simulated=both[0].job.simulated,
        cpu_model=both[0].job.first.cpu_model,
        node_count=both[0].job.node_count,
        runs=figures(runs),
        against=figures(baseline),
        paired=paired,
        per_unit_of_work=per_work,
        time=change(lambda repeat: repeat.time_s),
        energy=energy,
        meter=meter,
        meter_is_independent=meter in (*INDEPENDENT.values(), SLURM),
        claimed_saving=claim,
        claim_agrees=_agrees(claim, energy) if is_baseline_untuned else None,
        cautions=_cautions(both, len(given) + len(given_baseline) - len(both), meter, paired),
    )


def _meter(repeats: list[Repeat]) -> tuple[str | None, Callable[[Repeat], float | None]]:
    """The best that all of them have."""
    if name := next(
        (n for n in repeats[0].independent_j if all(n in r.independent_j for r in repeats)), None
    ):
        return name, lambda repeat: repeat.independent_j[name]
    if not all(repeat.own_j for repeat in repeats) or len({r.job.coverage for r in repeats}) > 1:
        return None, lambda repeat: None
    # One offset for all, or a difference of estimates would pass for a saving.
    job = repeats[-1].job
    offset = f", and {job.offset_w:.0f} W a node ({job.offset_source}) for the rest" * bool(job.offset_w)
    return job.coverage + offset, lambda r: (r.own_j or 0) + job.offset_w * r.time_s * r.job.node_count


def _took_turns(runs: list[Repeat], baseline: list[Repeat]) -> bool:
    order = sorted((r.start_unix_s, side) for side, group in enumerate((runs, baseline)) for r in group)
    pairs = list(pairwise(order))[::2]
    return len(runs) == len(baseline) > 1 and all(first[1] != second[1] for first, second in pairs)


def _change(a: list[float], b: list[float], paired: bool) -> Change:
    """Of logarithms: Student's interval for pairs, else Welch's."""
    mean = fmean(a) - fmean(b)
    if min(len(a), len(b)) < 2:
        return Change(_percent(mean))
    sides = [[x - y for x, y in zip(a, b, strict=True)]] if paired else [a, b]
    parts = [(variance(side) / len(side), len(side) - 1) for side in sides]
    total = sum(part for part, _ in parts)
    freedom = total**2 / sum(part**2 / count for part, count in parts) if total > 1e-30 else 1
    margin = min(stats.t.ppf(0.975, freedom) * math.sqrt(total), 10.0)
    return Change(_percent(mean), _percent(mean - margin), _percent(mean + margin))


def _percent(log_ratio: float) -> float:
    return round(100 * math.expm1(log_ratio), 3)


def _claim(runs: list[Repeat]) -> Change | None:
    """The mean of the runs' own. Their errors may be alike, so the interval does not shrink."""
    claims = [repeat.claim for repeat in runs if repeat.claim]
    if len(claims) < len(runs):
        return None
    return Change(*(round(fmean(getattr(c, end) for c in claims), 3) for end in ("percent", "low", "high")))


def _agrees(claim: Change | None, energy: Change | None) -> bool | None:
    if (
        not (claim and energy)
        or claim.low is None
        or claim.high is None
        or energy.low is None
        or energy.high is None
    ):
        return None
    margin = math.hypot(claim.high - claim.low, energy.high - energy.low) / 2
    return abs(claim.percent + energy.percent) <= margin


def _cautions(repeats: list[Repeat], left_out: int, meter: str | None, paired: bool) -> list[str]:
    def differ(trait: Callable[[Repeat], object]) -> bool:
        return any(trait(repeat) != trait(repeats[0]) for repeat in repeats)

    checks = {
        f"Left out, as failed, stopped, unfinished or suspended: {left_out}.": left_out > 0,
        UNSEEN_STATUS: any(repeat.job.ranks_without_status for repeat in repeats),
        "The runs did not take turns, so a drift of the machine may pass for a difference.": not paired,
        "No one meter covers all the runs throughout, so energy is not compared.": meter is None,
        "Slurm's figure is the whole node's only if its energy plugin reads IPMI or Cray's counters.": meter
        == SLURM,
        "The commands differ.": differ(lambda repeat: repeat.job.first.command),
        "The processors differ.": differ(lambda repeat: repeat.job.first.cpu_model),
        "The numbers of nodes or ranks differ.": differ(lambda r: (r.job.node_count, r.job.rank_count)),
    }
    return [caution for caution, applies in checks.items() if applies]
