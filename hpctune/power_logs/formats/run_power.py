"""A run folder's `power/`, or a part of it, copied away from its run. The domains are totalled."""

from hpctune.power_logs.formats.reading import ParsedLog
from hpctune.power_logs.source import Source


def read(source: Source) -> ParsedLog | None:
    frame = source.frame
    if not {"time", "node", "domain", "watts", "in_total", "simulated"} <= set(frame.columns):
        return None
    if frame["in_total"].dtype != bool or frame["simulated"].dtype != bool:
        return None
    if "interval_s" in frame and frame["interval_s"].dtype.kind == "f":
        # A run ends with a reading over a moment. It is mostly noise, and would count here as a whole sample.
        is_last = frame["time"] == frame.groupby("node")["time"].transform("max")
        frame = frame[~is_last | (frame["interval_s"] >= frame["interval_s"].median() / 4)]
    domains = frame[frame["in_total"]].pivot_table("watts", ["node", "time"], "domain")
    total = domains.sum(axis=1, skipna=False).rename("watts").reset_index()
    return ParsedLog(total.assign(simulated=bool(frame["simulated"].any())))
