"""Tells the site whose a run is, and what it saved: for the ledger, and in the job's Slurm comment."""

import os
from contextlib import suppress
from typing import Any

import msgspec

from hpctune.config.site import read_site
from hpctune.hardware.roots import Roots, user_dir
from hpctune.model.account import NodeAccount, job_saving
from hpctune.model.errors import HpctuneError
from hpctune.slurm.queries import ask, job_fields
from hpctune.store.ledger import MAX_TEXT, Claim, claim_name
from hpctune.store.records import NodeRecord
from hpctune.store.run_folder.home import user_name

MAX_COMMENT = 1000  # Slurm allows 1,024


def owner_of_job() -> dict[str, Any]:
    """As fields of a node's record."""

    def variable(name: str) -> str:
        return os.environ.get(f"SLURM_{name}", "").encode(errors="replace").decode()

    array, task = variable("ARRAY_JOB_ID"), variable("ARRAY_TASK_ID")
    return {
        "array_task": f"{array}_{task}" if array and task else None,
        "cluster": variable("CLUSTER_NAME"),
        "user": variable("JOB_USER") or user_name(),
        "slurm_account": variable("JOB_ACCOUNT"),
        "partition": variable("JOB_PARTITION"),
    }


def leave_claim(roots: Roots, record: NodeRecord) -> None:
    """For the epilog to collect, if the site keeps a ledger."""
    if record.job_id and record.account and not record.simulated:
        with suppress(HpctuneError, OSError):
            if read_site().ledger:
                with (user_dir(roots) / claim_name(record.job_id, record.node)).open("ab") as file:
                    file.write(msgspec.json.encode(_claim(record, record.account), enc_hook=float) + b"\n")


def _claim(record: NodeRecord, account: NodeAccount) -> Claim:
    saving = job_saving([(account, record.power_offset_w)]) if record.ending == "completed" else None
    has_tuned = record.policy == "static" or record.power_cap or any(r.work_unit for r in record.regions)
    has_bound = record.policy == "guarded" and not record.power_cap
    return Claim(
        program=(record.program or os.path.basename("".join(record.command[:1])))[:MAX_TEXT],
        started_unix_s=record.started_unix_s,
        runtime_s=record.runtime_s,
        tuned_s=account.tuned_s if has_tuned else 0.0,
        saved_j=saving.saved_j if saving else None,
        slowdown_percent=saving.slowdown.percent if saving else None,
        bound_percent=record.max_slowdown_percent if has_bound else None,
    )


def add_to_comment(record: NodeRecord, verdict: str) -> None:
    """What the user wrote there stays."""
    for comment in job_fields(os.environ, "k"):
        text = f"hpctune: {verdict.rstrip('.')}"
        if comment not in ("", "(null)"):
            text = f"{comment}; {text}"
        if len(text) <= MAX_COMMENT:
            ask(os.environ, "scontrol", "update", f"JobId={record.job_id}", f"Comment={text}")
