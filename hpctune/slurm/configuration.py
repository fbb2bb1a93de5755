"""Reads slurm.conf, for settings that need no question to the controller."""

import glob
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

USUAL_PATH = "/etc/slurm/slurm.conf"
MAX_INCLUDE_DEPTH = 8
_INCLUDE = re.compile(r"(?im)^\s*include\s+(\S+)")


def read_configuration(environ: Mapping[str, str]) -> str:
    """The text of slurm.conf and of the files that it includes, without comments. Empty if there is none."""
    return _read(Path(environ.get("SLURM_CONF") or USUAL_PATH), environ.get("SLURM_CLUSTER_NAME", "*"), 0)


def read_gres_configuration(environ: Mapping[str, str]) -> str:
    """The same for gres.conf, which lies beside it."""
    path = Path(environ.get("SLURM_CONF") or USUAL_PATH).with_name("gres.conf")
    return _read(path, environ.get("SLURM_CLUSTER_NAME", "*"), 0)


def node_name(environ: Mapping[str, str]) -> str:
    """What Slurm calls this node."""
    return environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]


def _read(path: Path, cluster: str, depth: int) -> str:
    texts = []
    with suppress(FileNotFoundError, PermissionError):
        texts.append(re.sub(r"#.*", "", path.read_text(errors="replace")))
        for pattern in _INCLUDE.findall(texts[0]) if depth < MAX_INCLUDE_DEPTH else ():
            for included in glob.glob(pattern.replace("%c", cluster), root_dir=path.parent):
                texts.append(_read(path.parent / included, cluster, depth + 1))
    return "\n".join(texts)
