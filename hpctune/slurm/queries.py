"""Questions to Slurm's controller, for the little that it tells a node in no other way."""

import os
from collections.abc import Collection, Mapping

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


def joules_per_node(environ: Mapping[str, str], steps: Collection[str]) -> dict[str, float]:
    """From the accounting of completed steps, each named JOB.STEP.

    `sstat` would not do during the step: it sums only the tasks that still run.
    """
    fields = "--format=JobIDRaw,State,NNodes,ConsumedEnergyRaw"
    if not steps:
        return {}
    answer = ask(environ, "sacct", "-n", "-P", "--noconvert", fields, f"--jobs={','.join(steps)}")
    found = {}
    for line in (answer or "").split("\n"):
        match line.split("|"):
            case [step, "COMPLETED", nodes, joules] if nodes.isdecimal() and joules.isdecimal():
                # Slurm prints a number near 2**64 for energy that it could not read.
                if step in steps and int(nodes) > 0 and 0 < int(joules) < 1e15:
                    found[step] = int(joules) / int(nodes)
    return found
