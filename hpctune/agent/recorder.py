"""Everything that touches the shared file system, on threads of its own: it may hang for minutes."""

import errno
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from hpctune.model.events import PowerRow, TimelineRow
from hpctune.model.notices import Notice, Notify
from hpctune.protocol.stderr import describe
from hpctune.store.records import NodeRecord
from hpctune.store.run_folder.home import make_private

MAX_WAITING_FLUSHES = 120  # After up to an hour, a hung file system costs data and no more memory.

Result = TypeVar("Result")
Flush = tuple[NodeRecord, list[PowerRow], list[TimelineRow]]


def in_background(task: Callable[[], Result]) -> Future[Result]:
    """On a daemon thread, unlike an executor's, so that the agent can end without it."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Recorder:
    def __init__(self, folder: Path, notify: Notify, is_central: bool = False) -> None:
        self._folder, self._is_central = folder, is_central
        self._notify = notify
        self._flushes: queue.SimpleQueue[Flush] = queue.SimpleQueue()
        self._rows_dropped = 0
        self.done = in_background(self._write_all)

    def flush(self, record: NodeRecord, power: list[PowerRow], timeline: list[TimelineRow]) -> None:
        """A finished record is the last."""
        if record.finished or self._flushes.qsize() < MAX_WAITING_FLUSHES:
            self._flushes.put((replace(record, rows_lost=self._rows_dropped), power, timeline))
        else:
            self._rows_dropped += len(power) + len(timeline)

    def _write_all(self) -> None:
        from hpctune.store.run_folder.writer import RunWriter  # This lets pyarrow load while the job runs.

        writer = None
        while True:
            record, power, timeline = self._flushes.get()
            writer = writer or RunWriter(self._folder, record)
            try:
                if self._is_central:
                    make_private(self._folder.parent)
                writer.flush(record, power, timeline)
            except OSError as error:
                self._notify(Notice("storage", f"cannot write to {self._folder} {_cause_and_cure(error)}."))
            if record.finished:
                return


def _cause_and_cure(error: OSError) -> str:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    cure = "with free space" if is_full else "that you can write to"
    return f"({error.strerror or describe(error)}): give --out a folder {cure}"
