"""What keeps one run from being set against another, for both kinds of `hpctune compare`."""

from collections.abc import Iterable

from hpctune.analysis.job import JobSummary

MIN_SHARE_OF_TIME = 0.8  # a choice: well beyond what repeated runs of one command usually differ by
STOPPED_EARLY = (
    "A run is much shorter than another of its command, and may have failed: the exit status of some ranks "
    "was not seen. --observe all sees them."
)
UNSEEN_STATUS = (
    "The exit status of some ranks was not seen, as is usual before Linux 6.15. "
    "The change holds only if the launcher ended with status 0."
)


def may_have_stopped_early(job: JobSummary, others: Iterable[JobSummary]) -> bool:
    """Where exit statuses were not seen, a failure shows only as a run that is far shorter than its like."""
    return bool(job.ranks_without_status) and any(
        job.runtime_s < MIN_SHARE_OF_TIME * _least_untuned_s(other)
        for other in others
        if (other.first.command, other.rank_count) == (job.first.command, job.rank_count)
    )


def _least_untuned_s(job: JobSummary) -> float:
    """What the run would have taken at the node's own clocks, at least. Only `guarded` has a bound."""
    seconds = job.runtime_s - job.suspended_s
    if job.first.policy == "guarded":
        return seconds / (1 + job.first.max_slowdown_percent / 100)
    return seconds if job.first.policy == "monitor" else 0.0
