"""Intel PCM's CSV: a row of groups above the header, and joules for each interval."""

from hpctune.power_logs.formats.parsed_log import ParsedLog
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.source import Source
from hpctune.power_logs.table import folded


def read(source: Source) -> ParsedLog | None:
    # The system's column comes before any of the same name for a socket.
    column = next(
        (name for name in source.first.columns if folded(name).startswith("proc energy (joules)")), None
    )
    if column is None:
        return None
    return ParsedLog(source.frames(), LogOptions(energy_column=column, energy_kind="interval"))
