"""turbostat's output: a preamble, then blocks whose first row sums up the whole system."""

import re

import pandas as pd

from hpctune.power_logs.formats.parsed_log import ParsedLog
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.source import Source

DEFAULT_PERIOD_S = 5.0
_HEADER = re.compile(r"(?:^|[\t ])(PkgWatt|Pkg_J)(?:[\t ]|$)", re.MULTILINE)
_TOPOLOGY = ("Package", "Die", "Node", "Core", "CPU")


def read(source: Source) -> ParsedLog | None:
    if not (found := _HEADER.search(source.head)):
        return None
    column = found[1]
    header: list[str] = []
    summaries = {}
    for number, line in enumerate(source.text.split("\n"), 1):
        fields = line.split()
        if column in fields:
            header = fields
        elif fields and len(fields) == len(header):
            row = dict(zip(header, fields, strict=True))
            if all(row.pop(name, "-") == "-" for name in _TOPOLOGY):  # With --Summary, this is every row.
                summaries[number] = row
    if not summaries:
        return None
    frame = pd.DataFrame.from_dict(summaries, orient="index")
    frame = frame.rename(columns={"Time_Of_Day_Seconds": "time_s"}).drop(columns="usec", errors="ignore")
    if column == "Pkg_J":
        return ParsedLog(
            [frame], LogOptions(energy_column=column, energy_kind="interval", period_s=DEFAULT_PERIOD_S)
        )
    return ParsedLog([frame], LogOptions(power_column=column, period_s=DEFAULT_PERIOD_S))
