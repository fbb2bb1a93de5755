"""Option values from the site's file, the user's file and the environment."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hpctune.model.errors import HpctuneError

SITE_FILE = Path("/etc/hpctune/config.toml")
MAX_FILE_BYTES = 1 << 20
MAX_KEY_PARTS = 8  # The time and memory that tomllib takes grow with the square of their number.
_NEXT_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""


def site_file() -> Path:
    """Under the hooks the environment is Slurm's own, and they check that only root can write the file."""
    return Path(os.environ.get("HPCTUNE_SITE_CONFIG") or SITE_FILE)


def user_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "hpctune/config.toml")


def read_file(path: Path) -> dict[str, Any]:
    """A configuration file's contents; empty if there is no such file."""
    if not os.path.isfile(path):
        return {}
    import tomllib  # This costs milliseconds on every rank, so it waits until there is a file.

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise HpctuneError(f"{path} is over 1 MiB, too large for a configuration file: replace it.")
        text = path.read_text(encoding="utf-8-sig")
        if _has_long_key(text):
            raise HpctuneError(f"{path} has a key of over {MAX_KEY_PARTS} dotted parts: correct the file.")
        return tomllib.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise HpctuneError(f"cannot read {path} ({error}): correct or remove the file.") from error


def _has_long_key(text: str) -> bool:
    """A key ends at `=`, or at the `]` of a table's header. Dots in a comment or a value do not."""
    runs = re.finditer(f"(?:{_NEXT_KEY_PART}){{{MAX_KEY_PARTS},}}+", text)
    return any(text.startswith(("=", "]"), run.end()) or len(run[0]) > 255 for run in runs)


def option_name(key: str) -> str:
    """`max-slowdown`, `Max_Slowdown` and `max_slowdown` are one option."""
    return key.lower().replace("-", "_")


def variable_name(option: str) -> str:
    return "HPCTUNE_" + option_name(option).upper()


def partition_of(environ: Mapping[str, str]) -> str:
    """Slurm may list all the partitions that a job was submitted to. It runs in the first."""
    return environ.get("SLURM_JOB_PARTITION", "").partition(",")[0]


class OptionTable(NamedTuple):
    """A table such as `[run]`, with keys as `option_name` spells them."""

    values: dict[str, Any]
    partitions: dict[str, dict[str, Any]]  # by Slurm's name for each, which is kept as it is


def read_table(path: Path, name: str) -> OptionTable:
    return _table(path, _keys(read_file(path), str(path)), name)


def _table(path: Path, contents: dict[str, Any], name: str) -> OptionTable:
    if isinstance(contents.get("partition"), dict):
        raise HpctuneError(
            f"{path} has a [partition] table: call it [site.partition.NAME] or [run.partition.NAME]."
        )
    values = _keys(contents.get(name, {}), f"[{name}] in {path}")
    if name not in ("site", "run"):
        return OptionTable(values, {})
    partitions = values.pop("partition", {})
    if not isinstance(partitions, dict) or not all(isinstance(each, dict) for each in partitions.values()):
        raise HpctuneError(f"[{name}.partition] in {path} lacks a name: write [{name}.partition.NAME].")
    return OptionTable(
        values,
        {key: _keys(table, f"[{name}.partition.{key}] in {path}") for key, table in partitions.items()},
    )


def _keys(table: object, where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise HpctuneError(f"{where} is not a table: give it one pair of brackets, on a line of its own.")
    values: dict[str, Any] = {}
    for key, value in table.items():
        if option_name(key) in values:
            raise HpctuneError(f"{where} has {key!r} twice, in two spellings: remove one.")
        values[option_name(key)] = value
    return values


def check_keys(values: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in values:
        if key not in known:
            import difflib

            close = difflib.get_close_matches(key[:100], known, 1)
            advice = f"perhaps you mean {close[0]}." if close else "remove it."
            raise HpctuneError(f"{where} has the unknown key {key[:100]!r}: {advice}")


def file_options(command: str, partition: str = "") -> dict[str, Any]:
    """The more specific table wins within a file, and the user's file beats the site's."""
    values: dict[str, Any] = {}
    for path in (site_file(), user_file()):
        contents = _keys(read_file(path), str(path))
        values |= {key: value for key, value in contents.items() if not isinstance(value, dict)}
        if isinstance(contents.get(command, {}), dict | list):  # A plain value is an option of that name.
            table = _table(path, contents, command)
            values |= table.values | table.partitions.get(partition, {})
    return values
