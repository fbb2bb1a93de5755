"""Opens a run folder and reads its records. It imports neither numpy nor pyarrow."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from hpctune.model.errors import HpctuneError
from hpctune.model.notices import NoticeKind
from hpctune.store import codec
from hpctune.store.records import RUN_FORMAT_VERSION, Format1Saving, NodeRecord
from hpctune.store.run_folder import layout

MAX_RECORD_BYTES = 256 << 20

# Format 1 kept only a notice's text. The first start that fits gives its kind.
_FORMAT_1_NOTICES: dict[str, NoticeKind] = {
    "tuning stopped early": "stopped",
    "energy is not measured: this node has no": "no-meter",
    "energy is not measured": "meter",
    "not tuning: this node has no": "no-knobs",
    "not tuning": "not-tuning",
}


class _Format1Record(msgspec.Struct):
    outcome: Format1Saving = Format1Saving()


@dataclass
class NodeFiles:
    """The files of one node. It has several records if agents followed one another there."""

    records: list[Path] = field(default_factory=list)
    power: list[Path] = field(default_factory=list)
    timeline: list[Path] = field(default_factory=list)

    def read_records(self) -> list[NodeRecord]:
        return [_read_record(path) for path in self.records]


@dataclass(frozen=True)
class Run:
    """The latest run in a folder. It holds only paths, so it is cheap to send to another process."""

    folder: Path
    run_id: str
    started_unix_s: float  # of the first node to start; the series count from here
    nodes: dict[str, NodeFiles]
    replaced_runs: int

    def files_of(self, node: str) -> NodeFiles:
        """The files of the node that a record names."""
        return self.nodes.get(layout.file_safe(node), NodeFiles())

    def records(self) -> Iterator[NodeRecord]:
        """Every agent's record, one at a time: a thousand of them may not fit in memory."""
        for files in self.nodes.values():
            yield from files.read_records()


def is_run_folder(path: Path) -> bool:
    return os.path.isdir(path / layout.NODES)


def open_run(folder: Path | str) -> Run:
    folder = Path(folder)
    try:
        homes = [folder, *sorted((folder / layout.EARLIER).glob("*"))]
        # Runs that start in the same instant can move each other aside, and leave the top empty.
        found = _starts(homes[:1]) or _starts(homes[1:])
        if not found:
            raise HpctuneError(
                f"{folder} holds no run: give the folder that `hpctune run` wrote "
                "(a job writes its first record within seconds)."
            )
        (home, run_id), started_ms = max(found.items(), key=lambda item: item[1])
        replaced_runs = sum(other.name != run_id for other in homes[1:])
        return Run(folder, run_id, started_ms / 1000, _nodes(home, run_id), replaced_runs)
    except OSError as error:
        raise HpctuneError(f"cannot read {folder} ({error.strerror}): check its permissions.") from error


def _starts(homes: list[Path]) -> dict[tuple[Path, str], int]:
    starts: dict[tuple[Path, str], int] = {}
    for home in homes:
        for writer_id, _ in layout.files_in(home / layout.NODES):
            key = (home, writer_id.run_id)
            starts[key] = min(starts.get(key, writer_id.started_ms), writer_id.started_ms)
    return starts


def _nodes(home: Path, run_id: str) -> dict[str, NodeFiles]:
    nodes: dict[str, NodeFiles] = defaultdict(NodeFiles)
    for subfolder, kind in (layout.NODES, "records"), (layout.POWER, "power"), (layout.TIMELINE, "timeline"):
        for writer_id, path in layout.files_in(home / subfolder):
            if writer_id.run_id == run_id:
                getattr(nodes[writer_id.node], kind).append(path)
    return {name: files for name, files in nodes.items() if files.records}


def _read_record(path: Path) -> NodeRecord:
    try:
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise HpctuneError(f"{path} is over 256 MiB, too large for a node's record: remove it.")
        data = path.read_bytes()
        try:
            record = codec.decode(data, NodeRecord)
            if record.version == 1:
                record.format_1_saving = codec.decode(data, _Format1Record).outcome
                record.notice_kinds = [_format_1_kind(line) for line in record.notices]
        except msgspec.ValidationError:
            _check_version(path, codec.version_of(data))
            raise
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise HpctuneError(f"cannot read {path} ({error}): move it away to see the other nodes.") from error
    _check_version(path, record.version)
    return record


def _format_1_kind(notice: str) -> str:
    return next((kind for start, kind in _FORMAT_1_NOTICES.items() if notice.startswith(start)), "other")


def _check_version(path: Path, version: int) -> None:
    if version > RUN_FORMAT_VERSION:
        raise HpctuneError(f"{path} has format {version}, from a newer hpctune: upgrade hpctune to read it.")
