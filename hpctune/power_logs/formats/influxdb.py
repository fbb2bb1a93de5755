"""InfluxDB's exports: the CSV of a Flux query, the CSV and JSON of an InfluxQL query, and line protocol."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.formats.parsed_log import ParsedLog, numbered
from hpctune.power_logs.source import Source
from hpctune.power_logs.table import Table

# A new header begins wherever the columns change.
_FLUX_HEADER = re.compile(
    r'^[", ;\t|]*result[", ;\t|]+table[", ;\t|].*\b_time\b.*$', re.MULTILINE | re.IGNORECASE
)
_QL_HEADER = re.compile(r'^"?name[", ;\t|]+(?:tags[", ;\t|]+)?time[", ;\t|].*$', re.MULTILINE | re.IGNORECASE)
_NANOSECONDS = re.compile(r"[,;\t]\d{19}[,;\t]")
_FUNCTIONS = ("mean", "median", "last", "first", "sum", "max", "min")  # InfluxQL names columns thus.

_NAME = r'(?:[^\\ ,="]|\\.)+'
_FIELD = rf'({_NAME})=("(?:[^\\"]|\\.)*"|[^ ,"]+)'
_POINT = re.compile(
    rf"(?P<measurement>(?:[^\\ ,#]|\\.)+)(?P<tags>(?:,{_NAME}={_NAME})*) "
    rf"(?P<fields>{_FIELD}(?:,{_FIELD})*) (?P<time>\d{{9,19}})"
)
_NO_POINT = re.compile(r"#.*|CREATE DATABASE .*|")


def read(source: Source) -> ParsedLog | None:
    if isinstance(answer := source.json, dict) and isinstance(results := answer.get("results"), list):
        if results and all(
            isinstance(each, dict) and {"series", "statement_id"} & each.keys() for each in results
        ):
            return ParsedLog([_from_json(results, source.name)], is_tagged=True)
        return None
    if _FLUX_HEADER.search(source.head):
        return ParsedLog(map(_from_flux, source.sections(_FLUX_HEADER)), is_tagged=True)
    if (header := _QL_HEADER.search(source.head)) and (
        "tags" in header[0].lower() or _NANOSECONDS.search(source.head)
    ):
        return ParsedLog(map(_from_influxql, source.sections(_QL_HEADER)), is_tagged=True)
    first = next(
        (line for line in source.head.split("\n", 50)[:50] if not _NO_POINT.fullmatch(line.strip())), ""
    )
    if _POINT.fullmatch(first.strip()):
        return ParsedLog(_from_line_protocol(source), is_tagged=True)
    return None


def read_table(source: Source) -> ParsedLog | None:
    """InfluxQL's table with its columns in another order, or saved in another format."""
    table = Table(source.first, source.name)
    if all(map(table.find, ("name", "tags", "time"))):
        return ParsedLog(map(_from_influxql, source.frames()), is_tagged=True)
    return None


def _from_flux(frame: pd.DataFrame) -> pd.DataFrame:
    """Without the query's range and the tables' numbers, which tell neither a time nor a series."""
    return frame.drop(
        columns=[name for name in frame if str(name).lower() in ("1", "table", "_start", "_stop")]
    )


def _from_influxql(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.rename(columns={Table(frame, "").find("name") or frame.columns[0]: "_measurement"})
    frame = frame.rename(columns=lambda name: re.sub(r"^name \(column \d+\)$", "name", name))
    table = Table(frame, "")
    if tags := table.find("tags"):
        codes, distinct = table.coded(tags)
        columns = pd.DataFrame(list(map(_tags, distinct))).fillna("").take(codes).set_axis(frame.index)
        frame = frame.drop(columns=tags)
        for name in columns.columns.difference(frame.columns, sort=False):
            frame[name] = columns[name].astype("string[pyarrow]")
    return _with_value(frame)


def _with_value(frame: pd.DataFrame) -> pd.DataFrame:
    table = Table(frame, "")
    function = None if table.find("value") else table.find(*_FUNCTIONS)
    return frame.rename(columns={function: "value"})


def _from_json(results: list[dict[str, Any]], file_name: str) -> pd.DataFrame:
    try:
        frames = [
            pd.DataFrame(series["values"], columns=series["columns"]).assign(
                _measurement=series.get("name", ""), **series.get("tags", {})
            )
            for result in results
            for series in result.get("series", ())
        ]
        return numbered(_with_value(pd.concat(frames).rename(columns=str)), "value")
    except (AttributeError, KeyError, TypeError, ValueError, pd.errors.InvalidIndexError) as error:
        raise HpctuneError(
            f"{file_name} holds no series of InfluxDB's: check the query and its range of time."
        ) from error


def _from_line_protocol(source: Source) -> Iterator[pd.DataFrame]:
    number = 0
    for text, _ in source.texts():
        rows, lines = [], []
        for line in map(str.strip, text.removesuffix("\n").split("\n")):
            number += 1
            if point := _POINT.fullmatch(line):
                shared = _tags(point["tags"]) | {
                    "_measurement": _unescaped(point["measurement"]),
                    "time": point["time"],
                }
                for name, value in re.findall(_FIELD, point["fields"]):
                    if re.match(r"[-+.\d]", value):  # Other values are text or booleans.
                        rows.append(shared | {"_field": _unescaped(name), "_value": value.rstrip("iu")})
                        lines.append(number)
            elif not _NO_POINT.fullmatch(line):
                raise HpctuneError(
                    f"{source.name}, line {number} is not line protocol with a time: correct it."
                )
        yield pd.DataFrame(rows, pd.Index(lines, name="line")).fillna("").astype("string[pyarrow]")


def _tags(text: str) -> dict[str, str]:
    """From `host=n1,rack=a`."""
    return {
        _unescaped(name): _unescaped(value)
        for name, value in re.findall(rf"(?:^|,)({_NAME})=((?:[^\\,]|\\.)*)", text)
    }


def _unescaped(text: str) -> str:
    return re.sub(r"\\([ ,=])", r"\1", text) if "\\" in text else text
