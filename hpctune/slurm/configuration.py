"""Reads slurm.conf, for settings that need no question to the controller."""

import glob
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

USUAL_PATHS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf", "/usr/local/etc/slurm.conf")
MAX_INCLUDE_DEPTH = 8
_INCLUDE = re.compile(r"(?im)^\s*include\s+(\S+)")


def find_configuration(environ: Mapping[str, str]) -> Path:
    """Where slurm.conf is, or else where it usually would be."""
    return Path(environ.get("SLURM_CONF") or next(filter(os.path.exists, USUAL_PATHS), USUAL_PATHS[0]))


def read_configuration(environ: Mapping[str, str], name: str = "") -> str:
    """The text of slurm.conf, or of the file of that name beside it. Empty if there is none.

    It holds the files that this one includes, and no comments.
    """
    path = find_configuration(environ)
    return _read(path.with_name(name) if name else path, environ.get("SLURM_CLUSTER_NAME", "*"), 0)


def node_name(environ: Mapping[str, str]) -> str:
    """What Slurm calls this node."""
    return environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]


def _read(path: Path, cluster: str, depth: int) -> str:
    texts = []
    with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError):
        texts.append(re.sub(r"#.*", "", path.read_text(errors="replace")))
        for pattern in _INCLUDE.findall(texts[0]) if depth < MAX_INCLUDE_DEPTH else ():
            for included in glob.glob(pattern.replace("%c", cluster), root_dir=path.parent):
                texts.append(_read(path.parent / included, cluster, depth + 1))
    return "\n".join(texts)
