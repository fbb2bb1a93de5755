"""Runs the demonstration's program as a user would run a job."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hpctune.config.run_options import RunOptions, as_flags
from hpctune.model.errors import HpctuneError
from hpctune.rank.start import own_command
from hpctune.simulation.virtual import demo_program


def run_demo(folder: Path, seconds: float, gpu: bool = False) -> Iterator[str]:
    """Yields the kind of region that the program is in, each time it changes."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise HpctuneError(f"cannot write to {folder} ({error.strerror}): give another --out.") from error
    flags = as_flags(RunOptions(out=str(folder), virtual_node=True, virtual_gpu=gpu, restart="discard"))
    program = [sys.executable, "-E", "-P", demo_program.__file__, str(seconds)]
    if gpu:
        program.append("gpu")
    with tempfile.TemporaryDirectory() as state, tempfile.TemporaryFile() as complaints:
        environment = os.environ | {"XDG_STATE_HOME": state}  # What it learns is of no use to the user.
        command = [*own_command(), "run", *flags, "--", *program]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=complaints, text=True
        ) as job:
            yield from map(str.strip, job.stdout or ())
        if job.returncode:
            complaints.seek(0)
            cause = " ".join(complaints.read().decode(errors="replace").split())[-300:]
            raise HpctuneError(f"the demo's program failed ({cause}): run `hpctune doctor`.")
