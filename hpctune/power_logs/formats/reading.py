"""What the reader of a native format hands back."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from hpctune.power_logs.options import LogOptions


class ParsedLog(NamedTuple):
    pieces: Iterable[pd.DataFrame]  # of one table
    defaults: LogOptions = LogOptions()  # what the format implies; the user's options win
    is_tagged: bool = False  # from a database: each row names its metric, and each column of text is a tag


def numbered(frame: pd.DataFrame, word: str) -> pd.DataFrame:
    """For a table whose rows are not the file's lines: messages then speak of "record 7"."""
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name=word))
