"""What a run keeps on disk while it holds knobs, so that its death can be undone."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import replace

from hpctune.hardware.recovery import public_journal, restore
from hpctune.hardware.recovery.write_log import WriteLog
from hpctune.store.journal import Grant, Journal, Saved, boot_id, write_record


class RunJournal:
    """It takes over `locks` once it is on disk, and holds them until it is closed."""

    def __init__(
        self, path: Path, values: list[Saved], job_id: str | None, grant: Grant | None, locks: ExitStack
    ) -> None:
        self._path = path
        self._record = Journal(
            boot_id=boot_id(),
            pid=os.getpid(),
            job_id=job_id,
            grant_token=grant.token if grant else None,
            values=values,
        )
        self.writes = locks.enter_context(closing(WriteLog(path, values)))
        self._save()
        self._locks = locks.pop_all()

    def correct(self, values: Iterable[Saved]) -> None:
        """A cap that was taken for the node's own value must not be what a repair writes back."""
        by_path = {saved.path: saved for saved in values}
        corrected = [by_path.get(saved.path, saved) for saved in self._record.values]
        if corrected != self._record.values:
            self._record = replace(self._record, values=corrected)
            self._save()

    def close(self, *, is_restored: bool) -> None:
        """After a failed restore the journal stays, for `repair`."""
        with self._locks:
            if is_restored:
                restore.forget(self._path)

    def _save(self) -> None:
        write_record(self._path, self._record, 0o600)
        if not self._record.grant_token:
            public_journal.publish(self._path)
