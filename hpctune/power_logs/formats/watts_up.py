"""Records as a Watts Up? meter sends them over its serial port: `#d,-,18,WATTS,...;`."""

import re

import pandas as pd

from hpctune.power_logs.formats.parsed_log import ParsedLog, numbered
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.source import Source

DEFAULT_PERIOD_S = 1.0
_RECORD = re.compile(r"#d,[^,\n]*,\d+,([^,\n]*),")


def read(source: Source) -> ParsedLog | None:
    if not _RECORD.search(source.head):
        return None
    # A garbled reading stays as a gap: the position of a record is its only time.
    tenths = pd.to_numeric(pd.Series(_RECORD.findall(source.text.replace("\0", ""))), errors="coerce")
    return ParsedLog(
        [numbered(pd.DataFrame({"watts": tenths / 10}), "record")], LogOptions(period_s=DEFAULT_PERIOD_S)
    )
