"""EAR's loop signatures, which give node, package, DRAM and GPU power a column each."""

from hpctune.power_logs.formats.parsed_log import ParsedLog
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.source import Source
from hpctune.power_logs.table import Table


def read(source: Source) -> ParsedLog | None:
    column = Table(source.first, source.name).find("DC_NODE_POWER_W")
    return ParsedLog(source.frames(), LogOptions(power_column=column)) if column else None
