"""What the reader of a native format hands back."""

from typing import NamedTuple

import pandas as pd

from hpctune.power_logs.options import LogOptions


class ParsedLog(NamedTuple):
    frame: pd.DataFrame
    defaults: LogOptions = LogOptions()  # what the format implies; the user's options win
