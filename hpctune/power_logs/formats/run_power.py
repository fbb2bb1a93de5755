"""A run folder's `power/`, or a part of it, copied away from its run. The domains are totalled."""

from collections.abc import Iterator

import pandas as pd

from hpctune.power_logs.formats.parsed_log import ParsedLog
from hpctune.power_logs.source import Source


def read(source: Source) -> ParsedLog | None:
    frame = source.first
    if not {"time", "node", "domain", "watts", "in_total", "simulated"} <= set(frame.columns):
        return None
    if frame["in_total"].dtype != bool or frame["simulated"].dtype != bool:
        return None
    return ParsedLog(_totals(source.frames()))


def _totals(frames: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    frame = next(frames)
    for following in frames:
        # The domains of one reading may lie in two pieces.
        goes_on = frame["time"] == frame["time"].iloc[-1]
        yield _total(frame[~goes_on])
        frame = pd.concat([frame[goes_on], following])
    yield _total(frame)


def _total(frame: pd.DataFrame) -> pd.DataFrame:
    if "interval_s" in frame and frame["interval_s"].dtype.kind == "f":
        # A run ends with a reading over a moment. It is mostly noise, and would count here as a whole sample.
        is_last = frame["time"] == frame.groupby("node")["time"].transform("max")
        frame = frame[~is_last | (frame["interval_s"] >= frame["interval_s"].median() / 4)]
    parts = frame[frame["in_total"]].drop_duplicates(["node", "time", "domain"]).reset_index(names="row")
    total = parts.groupby(["node", "time"], observed=True).agg(
        watts=("watts", "sum"), domains=("watts", "count"), row=("row", "first")
    )
    all_domains = total.groupby("node", observed=True)["domains"].transform("max").clip(lower=1)
    is_whole = total["domains"] == all_domains
    total = total.assign(watts=total["watts"].where(is_whole), simulated=bool(frame["simulated"].any()))
    return total.drop(columns="domains").reset_index().set_index("row")
