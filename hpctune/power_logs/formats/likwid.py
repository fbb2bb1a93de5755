"""`likwid-perfctr -t`: each row has four leading fields, then every metric for every CPU."""

import re

import pandas as pd

from hpctune.power_logs.formats.parsed_log import ParsedLog, numbered
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.source import Source

PACKAGE_POWER = ("Power PKG [W]", "Power [W]")  # as the ENERGY group names it on AMD and on Intel
_HEADER = re.compile(r"^#\sGID[|,]MetricsCount[|,]CpuCount[|,][^|,\n]*[|,](.*)", re.MULTILINE)
_ROW = re.compile(r"^1[,| ](\d{1,6})[,| ](\d{1,6})[,| ]([\d.]+)[,| ](.*)", re.MULTILINE)


def read(source: Source) -> ParsedLog | None:
    if not (header := _HEADER.search(source.head)):
        return None
    metrics = re.split("[|,]", " ".join(header[1].split()))
    powers = {name: position for position, name in enumerate(metrics) if name.endswith("[W]")}
    rows = []
    for _, cpu_count, time_s, rest in _ROW.findall(source.text):
        cpus, values = int(cpu_count), re.split("[,| ]", rest.strip())
        if len(values) == len(metrics) * cpus:  # If not, the program's own output broke into the line.
            sums = (_total(values[position * cpus : (position + 1) * cpus]) for position in powers.values())
            rows.append([time_s, *sums])
    column = next((name for name in PACKAGE_POWER if name in powers), None)
    return ParsedLog(
        [numbered(pd.DataFrame(rows, columns=["time_s", *powers]), "sample")], LogOptions(power_column=column)
    )


def _total(values: list[str]) -> float:
    """One CPU of each socket reports the package, and the others 0 or a dash."""
    return float(pd.to_numeric(pd.Series(values), errors="coerce").sum(min_count=1))
