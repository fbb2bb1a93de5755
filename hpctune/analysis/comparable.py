"""What keeps one run from being set against another, for both kinds of `hpctune compare`."""

from hpctune.analysis.job import JobSummary

UNSEEN_STATUS = (
    "The exit status of some ranks was not seen, as is usual before Linux 6.15. "
    "The change holds only if the launcher ended with status 0."
)


def lacks_job_energy(job: JobSummary) -> bool:
    """Whether the meters missed something that the job drew. GPUs that it was not given do not count."""
    return 0 < job.metered_nodes < job.node_count or any(record.lacks_job_energy for record in job.records)
