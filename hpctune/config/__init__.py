"""Option values from the site's file, the user's file and the environment."""

import os
import re
from pathlib import Path
from typing import Any

from hpctune.model.errors import HpctuneError

SITE_FILE = Path("/etc/hpctune/config.toml")
MAX_FILE_BYTES = 1 << 20
MAX_KEY_PARTS = 8  # tomllib's time and memory grow with the square of their number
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
    import tomllib  # costs milliseconds on every rank, so only when there is a file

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


def file_options(command: str) -> dict[str, Any]:
    """Values for a command: top-level keys, then its own table; the user's file beats the site's."""
    values: dict[str, Any] = {}
    for path in (site_file(), user_file()):
        contents = {option_name(key): value for key, value in read_file(path).items()}
        values |= {key: value for key, value in contents.items() if not isinstance(value, dict)}
        if isinstance(table := contents.get(command), dict):
            values |= {option_name(key): value for key, value in table.items()}
    return values
