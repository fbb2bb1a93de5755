"""The figures of one job, from the records of its nodes."""

from hpctune.analysis.job.summary import JobSummary, RegionUse, virtual_percentages

__all__ = ["JobSummary", "RegionUse", "virtual_percentages"]
