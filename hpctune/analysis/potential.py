"""Where the rest of the possible saving went. It rests on the tuner's fit, so every figure is an estimate."""

from msgspec import Struct

from hpctune.analysis.job import JobSummary
from hpctune.model.outcome import WIDER_BOUND_PERCENT

MIN_TUNABLE_SHARE = 0.05  # from less, nothing follows about the rest of the job


class Potential(Struct, frozen=True):
    """In percent of the job's untuned energy. The saving and the five losses add up to `possible`."""

    possible: float
    learning: float  # trying settings, and doubting the good ones
    overhead: float
    bound: float  # settings that save more, but are too slow
    untunable_time: float  # outside regions with a measure of work, were it to save as they do
    untuned_time: float  # on nodes that were left out, and after a stop
    once_learned: float  # the saving of a later run
    with_wider_bound: float | None  # likewise; None if the bound was that wide already


def potential(job: JobSummary) -> Potential | None:
    forecast = job.first.outcome.forecast
    if not forecast or not job.saved or forecast.tunable_share < MIN_TUNABLE_SHARE:
        return None
    overhead, tuned_share = job.overhead_percent or 0.0, job.tuned_share or 0.0
    within_bound, with_no_bound = max(0.0, forecast.within_bound), max(0.0, forecast.with_no_bound)
    losses = (
        max(0.0, within_bound * tuned_share - overhead - job.saved.percent),
        overhead,
        max(0.0, with_no_bound - within_bound),
        with_no_bound * max(0.0, 1 / forecast.tunable_share - 1),
        within_bound * (1 - tuned_share),
    )
    later = round(within_bound * tuned_share - overhead, 2)
    is_narrower = job.first.max_slowdown_percent < WIDER_BOUND_PERCENT
    wider = round(forecast.within_wider_bound * tuned_share - overhead, 2) if is_narrower else None
    possible, learning, overhead, bound, untunable, untuned = (
        round(percent, 2) for percent in (job.saved.percent + sum(losses), *losses)
    )
    return Potential(possible, learning, overhead, bound, untunable, untuned, later, wider)
