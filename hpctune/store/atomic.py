"""Replaces a file in one step, so that a reader or a kill never meets half of it."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from hpctune.model.errors import HpctuneError

_REMEDIES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some of your quota",
    errno.EACCES: "use a folder that you may write to",
    errno.EPERM: "use a folder that you may write to",
    errno.EROFS: "use a folder that you may write to",
}


def cannot_write(path: Path | str, error: OSError) -> str:
    """The line for the user, with the remedy that fits the cause."""
    remedy = _REMEDIES.get(error.errno or 0, "give another path")
    return f"cannot write {path} ({error.strerror or error}): {remedy}."


@contextlib.contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Gives a draft to write, which then becomes `path`. By default no other writer has its name."""
    draft = draft or path.parent / f".{path.name}.{os.urandom(8).hex()}"
    try:
        yield draft
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def write_whole(path: Path, contents: bytes) -> None:
    """A file that the user named: all of it, or nothing and an error for the user."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(contents)
            return
        with replacing(Path(os.path.realpath(path))) as draft:
            draft.touch()
            with contextlib.suppress(OSError):  # A file that was private stays so.
                draft.chmod(path.stat().st_mode & 0o777 | 0o200)
            draft.write_bytes(contents)
    except OSError as error:
        raise HpctuneError(cannot_write(path, error)) from error
