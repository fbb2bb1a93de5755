"""The metering step of evidence.sbatch, under a real Slurm that takes four harmless devices for GPUs."""

import os
from pathlib import Path

import pytest

from tests.support.slurm import TOOLS, cluster

SCRIPT = Path(__file__).parents[2] / "slurm/evidence.sbatch"
GRES = "".join(f"Name=gpu File=/dev/{name}\n" for name in ("null", "zero", "full", "random"))
# Stands for hpctune. As the metering task it notes its GPUs, and then runs as long as it is asked to.
HPCTUNE = """#!/bin/bash
[ "$3" = monitor ] || exit 0
mkdir -p "$9/nodes"
echo "$CUDA_VISIBLE_DEVICES" >"$9/nodes/$SLURMD_NODENAME.json"
exec "${@:11}"
"""


@pytest.mark.needs(*TOOLS)
def test_the_metering_step_sees_all_gpus_however_the_job_asks_for_them(tmp_path):
    (tmp_path / "hpctune").write_text(HPCTUNE)
    (tmp_path / "hpctune").chmod(0o755)
    environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "EVIDENCE_PAIRS": "0"}
    with cluster({"GresTypes": "gpu"}, node_extra="CPUs=4 Gres=gpu:4", files={"gres.conf": GRES}) as slurm:
        for request in ("--gpus-per-task=1", "--ntasks-per-gpu=1", "--gpus=8"):
            slurm.run("sbatch", "-N2", "-n8", request, SCRIPT, "true", env=environ, cwd=tmp_path, check=True)
        slurm.wait_until_idle()
    assert [path.read_text() for path in tmp_path.glob("evidence-*/meters/nodes/*")] == ["0,1,2,3\n"] * 6
