"""What a rank ran when, whether or not that was a region."""

from msgspec import Struct

from hpctune.model.settings import CallPath

# From this time on, the rank mostly ran in this call. An empty path means that it was not on a CPU.
ActivityChange = tuple[float, CallPath]


class Activity(Struct, frozen=True):
    """From `time_s[i]` after the start of the run, the rank mostly ran in `paths[path[i]]`."""

    paths: list[CallPath] = []
    time_s: list[float] = []
    path: list[int] = []
