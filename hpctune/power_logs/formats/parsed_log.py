"""What the reader of a native format hands back."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from hpctune.power_logs.options import LogOptions


class ParsedLog(NamedTuple):
    pieces: Iterable[pd.DataFrame]  # of one table
    defaults: LogOptions = LogOptions()  # The format implies these, and the user's options override them.
    is_tagged: bool = False  # In a database's table, rows name their metric and text columns are tags.


def numbered(frame: pd.DataFrame, word: str) -> pd.DataFrame:
    """For a table whose rows are not the file's lines: messages then speak of "record 7"."""
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name=word))
