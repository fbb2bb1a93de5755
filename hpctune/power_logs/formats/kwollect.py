"""Replies of Kwollect, the Grid'5000 metrics API: a row for each value of each metric."""

from hpctune.power_logs.formats.parsed_log import ParsedLog
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.source import Source
from hpctune.power_logs.table import Table

NODE_METERS = ("wattmetre_power_watt", "pdu_outlet_power_watt", "bmc_node_power_watt")  # the best first


def read(source: Source) -> ParsedLog | None:
    table = Table(source.first, source.name)
    if not (column := table.find("metric_id")):
        return None
    metrics = set(table.strings(column).unique())
    meter = next((name for name in NODE_METERS if name in metrics), None)
    if meter is None:
        return None
    return ParsedLog(source.frames(), LogOptions(where=(f"{column}={meter}",), power_unit="W"))
