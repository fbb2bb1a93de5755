"""`perf stat -I MS -e power/energy-.../`, with or without `-x`. Each event becomes a column of watts."""

import re

import numpy as np
import pandas as pd

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.formats.parsed_log import ParsedLog, numbered
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.source import Source

PREFERRED_EVENTS = ("power/energy-pkg/", "power/energy-psys/")
_ROW = re.compile(
    r"""^[ "]*(?P<time>\d+[.,]\d+(?:e[-+]\d+)?)[,;\t "]+
    (?:CPU\d+[,;\t "]+|[SN]\d+[-\w]*[,;\t "]+\d+[,;\t "]+)?    # -A or --per-socket
    (?P<joules>[0-9][-+e0-9.,]{0,30}|<not[ ]counted>)(?<!,)[,;\t "]+Joules[,;\t "]+(?P<event>[\w/-]+)""",
    re.MULTILINE | re.VERBOSE | re.IGNORECASE | re.ASCII,
)


def read(source: Source) -> ParsedLog | None:
    if not _ROW.search(source.head):
        return None
    lines = source.text.split("\n")
    for number, line in enumerate(lines[:-1], 1):  # The last line may be cut short.
        # A row passed over would spread the next one's joules across two intervals.
        if "power/energy-" in line and not line.startswith("#") and not _ROW.match(line):
            raise HpctuneError(f"{source.name}, line {number} is not as perf stat writes it: correct it.")
    rows = pd.DataFrame(_ROW.findall(source.text), columns=["time_s", "joules", "event"])
    rows["event"] = rows["event"].str.lower()
    for name in "time_s", "joules":
        # perf always prints decimals, so the last mark is the decimal one in any locale.
        digits = rows[name].str.replace(r"[.,](?=.*[.,])", "", regex=True).str.replace(",", ".")
        rows[name] = pd.to_numeric(digits, errors="coerce")
    steps_s = rows.groupby("event")["time_s"].diff()
    if steps_s.min() < 0 < steps_s.max():
        raise HpctuneError(
            f"the times in {source.name} start again: give each run of perf stat its own file."
        )
    joules = rows.groupby(["time_s", "event"])["joules"].sum(min_count=1).unstack()
    intervals_s = np.diff(joules.index, prepend=0.0)
    if len(intervals_s) > 2 and intervals_s[0] > 1.5 * np.median(intervals_s[1:]):
        joules, intervals_s = joules.iloc[1:], intervals_s[1:]  # The log's first rows were cut off.
    watts = joules.div(intervals_s, axis=0)
    event = next((name for name in PREFERRED_EVENTS if name in watts), watts.columns[0])
    return ParsedLog(
        [numbered(watts.reset_index(), "interval")], LogOptions(power_column=event, power_unit="W")
    )
