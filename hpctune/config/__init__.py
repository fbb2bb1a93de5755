"""Option values from the site's file, the user's file and the environment."""

import os
from pathlib import Path
from typing import Any

from hpctune.model.errors import HpctuneError

SITE_FILE = Path("/etc/hpctune/config.toml")
MAX_FILE_BYTES = 1 << 20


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
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise HpctuneError(f"cannot read {path} ({error}): correct or remove the file.") from error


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
