"""A run folder's `power/`, or a part of it, copied away from its run. The domains are totalled."""

from hpctune.store.power_logs.formats.reading import ParsedLog
from hpctune.store.power_logs.source import Source


def read(source: Source) -> ParsedLog | None:
    frame = source.frame
    if not {"time", "node", "domain", "watts", "in_total", "simulated"} <= set(frame.columns):
        return None
    if frame["in_total"].dtype != bool or frame["simulated"].dtype != bool:
        return None
    domains = frame[frame["in_total"]].pivot_table("watts", ["node", "time"], "domain")
    total = domains.sum(axis=1, skipna=False).rename("watts").reset_index()
    return ParsedLog(total.assign(simulated=bool(frame["simulated"].any())))
