"""How far runs differ from a baseline, and whether hpctune's own claim agrees.

The result names no user, host, folder or program, so that a site can pass it on.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from statistics import fmean, variance

from msgspec import Struct

from hpctune import __version__
from hpctune.analysis.comparison.cautions import cautions, obstacles
from hpctune.analysis.comparison.repeats import INDEPENDENT, SLURM, Repeat
from hpctune.model.errors import HpctuneError

EQUAL_WORK = 1.05  # the most work of any run against the least


class Change(Struct, frozen=True):
    """In percent of the baseline. One run on a side gives no interval."""

    percent: float
    low: float | None = None
    high: float | None = None

    @property
    def margin(self) -> float | None:
        return None if self.low is None or self.high is None else (self.high - self.low) / 2


class RunFigures(Struct, frozen=True):
    time_s: float
    energy_j: float | None
    work: float | None


class Comparison(Struct, kw_only=True):
    version: int = 1
    hpctune: str = __version__
    simulated: bool
    cpu_model: str
    node_count: int
    runs: list[RunFigures]
    against: list[RunFigures]
    paired: bool  # they took turns, so each run is set against its neighbour
    per_unit_of_work: bool
    time: Change | None  # None where the runs cannot be compared; the cautions say why
    energy: Change | None
    meter: str | None
    meter_is_independent: bool
    claimed_saving: Change | None
    claim_agrees: bool | None
    cautions: list[str]


def compare_groups(given: list[Repeat], given_baseline: list[Repeat]) -> Comparison:
    """Leaves out the runs that did not complete, and refuses groups that cannot be compared."""
    runs, baseline = ([repeat for repeat in side if not repeat.fault] for side in (given, given_baseline))
    if not (runs and baseline):
        raise HpctuneError(
            "each side needs a run that finished with status 0, and was not stopped or suspended."
        )
    if reasons := obstacles(runs + baseline):
        raise HpctuneError(f"{reasons[0]}: give only runs that are alike.")
    if {(r.start_unix_s, r.time_s) for r in runs} & {(r.start_unix_s, r.time_s) for r in baseline}:
        raise HpctuneError("a run is on both sides of --against: name it once.")
    found = compare(runs, baseline)
    if left_out := len(given + given_baseline) - len(runs + baseline):
        found.cautions.insert(0, f"Left out, as failed, stopped, unfinished or suspended: {left_out}.")
    return found


def compare(runs: list[Repeat], baseline: list[Repeat]) -> Comparison:
    both = runs + baseline
    refusals = [f"No change is given, because {reason}." for reason in obstacles(both)]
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

    energy = change(energy_j) if meter and not refusals else None
    claim = _claim(runs)
    is_baseline_untuned = not any(repeat.claim or repeat.job.changed_clocks for repeat in baseline)
    return Comparison(
        simulated=any(repeat.job.simulated for repeat in both),
        cpu_model=both[0].job.first.cpu_model,
        node_count=both[0].job.node_count,
        runs=figures(runs),
        against=figures(baseline),
        paired=paired,
        per_unit_of_work=per_work,
        time=None if refusals else change(lambda repeat: repeat.time_s),
        energy=energy,
        meter=meter,
        meter_is_independent=meter in (*INDEPENDENT.values(), SLURM),
        claimed_saving=claim,
        claim_agrees=_agrees(claim, energy) if is_baseline_untuned else None,
        cautions=refusals or cautions(both, meter, paired),
    )


def _meter(repeats: list[Repeat]) -> tuple[str | None, Callable[[Repeat], float | None]]:
    """The name of the best meter that all the runs have, and a function that reads it."""
    if name := next(
        (n for n in repeats[0].independent_j if all(n in r.independent_j for r in repeats)), None
    ):
        return name, lambda repeat: repeat.independent_j[name]
    if not all(repeat.own_j for repeat in repeats) or len({r.job.coverage for r in repeats}) > 1:
        return None, lambda repeat: None
    # All runs get one offset, or a difference of estimates would pass for a saving.
    job = repeats[-1].job
    offset = f", and {job.offset_w:.0f} W per node ({job.offset_source}) for the rest" if job.offset_w else ""
    return job.coverage + offset, lambda r: (r.own_j or 0) + job.offset_w * r.time_s * r.job.node_count


def _took_turns(runs: list[Repeat], baseline: list[Repeat]) -> bool:
    order = sorted((r.start_unix_s, side) for side, group in enumerate((runs, baseline)) for r in group)
    pairs = list(pairwise(order))[::2]
    return len(runs) == len(baseline) > 1 and all(first[1] != second[1] for first, second in pairs)


def _change(a: list[float], b: list[float], paired: bool) -> Change:
    """Takes logarithms. The interval is Student's for pairs, and otherwise Welch's."""
    mean = fmean(a) - fmean(b)
    if min(len(a), len(b)) < 2:
        return Change(_percent(mean))
    sides = [[x - y for x, y in zip(a, b, strict=True)]] if paired else [a, b]
    parts = [(variance(side) / len(side), len(side) - 1) for side in sides]
    total = sum(part for part, _ in parts)
    freedom = total**2 / sum(part**2 / count for part, count in parts) if total > 1e-30 else 1
    from scipy import stats  # It takes a second to import, which two single runs need not wait for.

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
    if not (claim and energy) or claim.margin is None or energy.margin is None:
        return None
    return abs(claim.percent + energy.percent) <= math.hypot(claim.margin, energy.margin)
