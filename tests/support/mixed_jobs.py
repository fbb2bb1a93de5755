"""Jobs of every kind on the two-node cluster, and what the ledger should then hold."""

import os
import random

from hpctune.store import ledger, ledger_reader
from tests.support.slurm import wait_for

WRAPPED = "srun hpctune run --quiet --policy static --uncore-mhz 1500 -- sh -c 'sleep 0.5; :'"
KINDS = {
    "wrapped": ("-N2", "--exclusive", "--wrap", WRAPPED),
    "bare": ("-N1", "--exclusive", "--wrap", "sleep 0.3"),
    "array": ("--array=1-3", "--wrap", "sleep 0.3"),
    "shared": ("-n1", "--wrap", "timeout 0.5 sha1sum /dev/zero"),
    "cancelled": ("-N2", "--exclusive", "--wrap", "touch started-$SLURM_JOB_ID; sleep 60"),
    "requeued": (
        "-n1",
        "--requeue",
        "--wrap",
        "[ $SLURM_RESTART_COUNT ] || { touch started-$SLURM_JOB_ID; sleep 60; }",
    ),
}


def keep_ledger(site):
    (folder := site.work.parent / "ledger").mkdir()
    site.configure(f"ledger = '{folder}'")
    return folder


def run_jobs(site, kinds):
    """Gives the number of jobs, and of the lines that they should leave."""
    jobs = lines = 0
    for kind in kinds:
        job_id = site.start("sbatch", "--parsable", "-J", kind, *KINDS[kind]).communicate()[0].strip()
        jobs += 3 if kind == "array" else 1
        lines += {"array": 3, "wrapped": 2, "cancelled": 2, "requeued": 2}.get(kind, 1)
        if kind in ("cancelled", "requeued"):
            wait_for((site.work / f"started-{job_id}").exists, "the job", 300)
            site.slurm.run(*(["scancel"] if kind == "cancelled" else ["scontrol", "requeue"]), job_id)
    return jobs, lines


def shuffled_kinds(job_count, seed):
    luck, kinds = random.Random(seed), []
    while len(kinds) + 2 * kinds.count("array") < job_count:
        kinds += luck.choices(list(KINDS), (5, 5, 1, 6, 1, 1))
    return kinds


def read_when_complete(folder, line_count):
    def read():
        table = ledger_reader.read_lines(
            ledger_reader.ledger_files(folder), list(ledger.LedgerLine.__struct_fields__)
        )[0]
        return len(table) >= line_count and table.to_pylist()

    return wait_for(read, "the ledger's lines", 400)


def shims_first(site):
    return f"PATH={site.work.parent}/prefix/share/hpctune/slurm/shims:{os.environ['PATH']}"
