"""Prometheus's answer to a range query: for each series, its labels and a list of [Unix time, "value"]."""

import msgspec
import numpy as np
import pandas as pd

from hpctune.model.errors import HpctuneError
from hpctune.model.text import plain
from hpctune.power_logs.formats.parsed_log import ParsedLog, numbered
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.source import Source


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, float | None]] = []  # A series of histograms has none.


def read(source: Source) -> ParsedLog | None:
    answer = source.json
    if isinstance(answer, dict):
        if answer.get("status") == "error" and "errorType" in answer:
            raise HpctuneError(
                f"{source.name} holds Prometheus's error ({plain(answer.get('error'))[:200]}): query again."
            )
        data = answer.get("data", answer)
        if not (isinstance(data, dict) and "resultType" in data):
            return None
        if data["resultType"] != "matrix":
            raise HpctuneError(f"{source.name} holds one instant: ask Prometheus's /api/v1/query_range.")
        answer = data.get("result")
    elif (
        not (isinstance(answer, list) and answer and isinstance(answer[0], dict))
        or not {"metric", "values"} <= answer[0].keys()
    ):
        return None
    try:
        series = [each for each in msgspec.convert(answer, list[_Series], strict=False) if each.values]
    except msgspec.ValidationError as error:
        raise HpctuneError(
            f"{source.name} is not as Prometheus writes it ({error}): save it again."
        ) from error
    if not series:
        raise HpctuneError(f"{source.name} holds no series: check the query and its range of time.")
    labels = pd.DataFrame([each.metric for each in series]).fillna("").astype("string[pyarrow]")
    # A label must not pass for the samples' own columns.
    labels = labels.rename(
        columns=lambda name: f"{name} label" if name.lower() in ("timestamp", "value") else name
    )
    samples = np.concatenate([np.array(each.values, np.float64) for each in series])
    frame = labels.take(np.repeat(np.arange(len(series)), [len(each.values) for each in series]))
    frame = frame.assign(timestamp=samples[:, 0], value=samples[:, 1])
    # Prometheus keeps energy as counters. A query of their rate has lost its name, and is power.
    has_counters = all(each.metric.get("__name__") for each in series)
    defaults = LogOptions(
        time_unit="s", power_column="value", energy_kind="counter" if has_counters else None
    )
    return ParsedLog([numbered(frame, "sample")], defaults, is_tagged=True)
