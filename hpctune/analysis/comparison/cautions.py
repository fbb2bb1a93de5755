"""What keeps runs from being compared, or makes the result doubtful."""

from collections.abc import Callable

from hpctune.analysis.comparison.repeats import SLURM, Repeat
from hpctune.analysis.job import JobSummary

MIN_SHARE_OF_TIME = 0.8  # Repeated runs of one command usually differ by far less.


def obstacles(repeats: list[Repeat]) -> list[str]:
    """The reasons why no change can be given."""
    jobs = [repeat.job for repeat in repeats]
    found = [f"a run {repeat.fault}" for repeat in repeats if repeat.fault]
    if len({job.simulated for job in jobs}) > 1:
        found.append("some runs are simulated and some are not")
    if any(_may_have_stopped_early(job, other) for job in jobs for other in jobs):
        found.append(
            "a run is much shorter than another of its command, and may have failed: "
            "the exit status of some ranks was not seen (--observe all sees them)"
        )
    return list(dict.fromkeys(found))


def cautions(repeats: list[Repeat], meter: str | None, paired: bool) -> list[str]:
    def differ(trait: Callable[[JobSummary], object]) -> bool:
        return any(trait(repeat.job) != trait(repeats[0].job) for repeat in repeats)

    found = []
    if any(repeat.job.ranks_without_status for repeat in repeats):
        found.append(
            "The exit status of some ranks was not seen, as is usual before Linux 6.15. "
            "The change holds only if the launcher ended with status 0."
        )
    if len(repeats) > 2 and not paired:
        found.append(
            "The two groups did not alternate, so a slow drift of the machine may look like a change."
        )
    if meter is None:
        found.append("No single meter covers the whole of every run, so energy is not compared.")
    if meter == SLURM:
        found.append(
            "Slurm's figure is the whole node's only if its energy plugin reads IPMI or Cray's counters."
        )
    if differ(lambda job: job.first.command):
        found.append("The commands differ.")
    if differ(lambda job: job.first.cpu_model):
        found.append("The processors differ.")
    if differ(lambda job: (job.node_count, job.rank_count)):
        found.append("The numbers of nodes or ranks differ.")
    return found


def _may_have_stopped_early(job: JobSummary, other: JobSummary) -> bool:
    """Where exit statuses were not seen, a failure shows only as a run that is far shorter than its like."""
    is_alike = (other.first.command, other.rank_count) == (job.first.command, job.rank_count)
    if not (job.ranks_without_status and is_alike):
        return False
    # Without a bound, the other run may have been slowed by any amount.
    bound_percent = 0.0 if other.first.policy == "monitor" else other.bound_percent
    if bound_percent is None:
        return False
    least_untuned_s = (other.runtime_s - other.suspended_s) / (1 + bound_percent / 100)
    return job.runtime_s < MIN_SHARE_OF_TIME * least_untuned_s
