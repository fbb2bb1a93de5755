"""Questions to Slurm's controller, for the little that it tells a node in no other way."""

import os
from collections.abc import Mapping

TIMEOUT_S = 3.0


def ask(environ: Mapping[str, str], command: str, *arguments: str) -> str | None:
    """What a Slurm command prints, or None. A hook has no PATH that leads to it, but knows slurm.conf."""
    import shutil
    import subprocess

    prefix = os.path.dirname(os.path.dirname(environ.get("SLURM_CONF") or "/etc/slurm.conf"))
    folders = [*environ.get("PATH", os.defpath).split(os.pathsep), os.path.join(prefix, "bin")]
    program = shutil.which(command, path=os.pathsep.join(filter(os.path.isabs, folders)))
    kept = {name: value for name, value in environ.items() if not name.startswith(("SQUEUE_", "SACCT_"))}
    try:
        done = program and subprocess.run(
            [program, *arguments], env=kept, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.decode(errors="replace") if done and done.returncode == 0 else None


def job_fields(environ: Mapping[str, str], fields: str) -> list[str]:
    """Of the job in SLURM_JOB_ID, by squeue's letters. Only the last may be the user's text."""
    job_id, pattern = environ.get("SLURM_JOB_ID", ""), "|".join(f"%{letter}" for letter in "A" + fields)
    answer = ask(environ, "squeue", "-h", "-t", "all", "-j", job_id, "-o", pattern) or ""
    # The id of an array's last task also stands for the whole array.
    rows = (line.split("|", len(fields)) for line in answer.split("\n"))
    return next((row[1:] for row in rows if row[0] == job_id and len(row) == len(fields) + 1), [])
