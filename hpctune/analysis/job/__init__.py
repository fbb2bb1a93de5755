"""The figures of one job, from the records of its nodes."""

from hpctune.analysis.job.regions import RegionUse
from hpctune.analysis.job.summary import JobSummary
from hpctune.analysis.job.virtual import virtual_percentages

__all__ = ["JobSummary", "RegionUse", "virtual_percentages"]
