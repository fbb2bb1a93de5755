"""The job's stacks in speedscope's file format, weighted by time and, where metered, by energy."""

import msgspec

from hpctune import __version__
from hpctune.analysis.job import JobSummary
from hpctune.analysis.job.call_tree import stack_energies
from hpctune.views import units
from hpctune.views.report import headline

SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def speedscope_file(job: JobSummary) -> bytes:
    frames: dict[str, int] = {}
    # In path order, so that speedscope's time view keeps each function's callees together.
    paths = sorted(job.stacks)
    samples = [[frames.setdefault(name, len(frames)) for name in path] for path in paths]
    weightings = [("Time, summed over the observed ranks", "seconds", job.stacks)]
    if energies_j := stack_energies(job):
        weightings.append((f"Energy in joules, covering {job.coverage}", "none", energies_j))
    profiles = [
        {
            "type": "sampled",
            "name": units.marked(name, job.simulated),
            "unit": unit,
            "startValue": 0,
            "endValue": sum(weights.values()),
            "samples": samples,
            "weights": [weights[path] for path in paths],
        }
        for name, unit, weights in weightings
    ]
    return msgspec.json.encode(
        {
            "$schema": SCHEMA,
            "name": headline.title(job),
            "exporter": f"hpctune@{__version__}",
            "shared": {"frames": [{"name": name} for name in frames]},
            "profiles": profiles,
        }
    )
