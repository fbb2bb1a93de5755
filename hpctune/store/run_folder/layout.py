"""Where a run's files lie, and how a folder that holds another run is made free."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from hpctune.model.settings import CallPath
from hpctune.store.records import NodeRecord

NODES, POWER, TIMELINE = "nodes", "power", "timeline"
SUBFOLDERS = (POWER, TIMELINE, NODES)
EARLIER = "earlier"
TEMPORARY = ".tmp"

_FILE_NAME = re.compile(
    r"(?P<node>[^+]+)\+(?P<run_id>[^+.][^+]*)\+(?P<started_ms>[0-9]+)-(?P<token>[0-9a-f]+)"
    r"(\.json|\+[0-9]+\.parquet)"
)


class WriterId(NamedTuple):
    """The agent that a file comes from, as the file's name tells it."""

    node: str
    run_id: str
    started_ms: int
    token: str

    @classmethod
    def new(cls, record: NodeRecord) -> "WriterId":
        started_ms = round(record.started_unix_s * 1000)
        return cls(file_safe(record.node), file_safe(record.run_id), started_ms, secrets.token_hex(3))

    @property
    def stem(self) -> str:
        return f"{self.node}+{self.run_id}+{self.started_ms}-{self.token}"


def file_safe(text: str) -> str:
    # Parquet readers pass over files whose names begin with a dot or an underscore.
    return re.sub(r"[^A-Za-z0-9._-]", "-", text).lstrip("._")[:96] or "unnamed"


def join_path(path: CallPath) -> str:
    """A region as the timeline spells it."""
    return ";".join(name.replace("%", "%25").replace(";", "%3B") for name in path)


def split_path(text: str) -> CallPath:
    return tuple(map(unquote, text.split(";")))


def files_in(folder: Path) -> Iterator[tuple[WriterId, Path]]:
    """The files that agents wrote in one subfolder, in name order."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for name in sorted(os.listdir(folder)):
            if found := _FILE_NAME.fullmatch(name):
                writer_id = WriterId(found["node"], found["run_id"], int(found["started_ms"]), found["token"])
                yield writer_id, folder / name


def runs_in(folder: Path) -> set[str]:
    return {writer_id.run_id for subfolder in SUBFOLDERS for writer_id, _ in files_in(folder / subfolder)}


def move_aside(folder: Path, run_id: str, token: str | None = None) -> None:
    """Move a run's files, or one agent's, to `earlier/RUN_ID`. Many nodes may do so at once."""
    for subfolder in SUBFOLDERS:
        target = folder / EARLIER / run_id / subfolder
        target.mkdir(parents=True, exist_ok=True)
        for writer_id, path in files_in(folder / subfolder):
            if writer_id.run_id == run_id and token in (None, writer_id.token):
                with contextlib.suppress(FileNotFoundError):
                    path.rename(target / path.name)
