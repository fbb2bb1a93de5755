"""Where a user's run folders go by default."""

import contextlib
import errno
import os
import pwd
import stat
from pathlib import Path


def user_name() -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return str(os.geteuid())


def runs_home(runs_dir: str | None) -> str:
    return os.path.join(runs_dir, user_name()) if runs_dir else os.getcwd()


def make_private(home: Path) -> None:
    """Any user may write in its parent, so one of them could have created it first."""
    with contextlib.suppress(FileExistsError):
        home.mkdir(0o700)
    status = home.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EACCES, f"{home} is another user's")
