"""Short names for a job's regions."""

from collections import Counter
from collections.abc import Sequence

from hpctune.analysis.job.summary import JobSummary
from hpctune.model.settings import CallPath
from hpctune.phases.naming.regions import short_names


def region_names(job: JobSummary, paths: Sequence[CallPath]) -> list[str]:
    """The names that both `report` and `phases` give these regions."""
    folded = {path: job.folded(path) for path in paths}
    counts = Counter(folded.values())
    # Regions that differ only inside a library need its functions to tell them apart.
    return short_names([folded[path] if counts[folded[path]] == 1 else path for path in paths])
