"""A site's set-up on the two-node cluster: the ledger, the shims, a central folder and the Slurm comment."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.hooked import NOBODY, hooked_cluster
from tests.support.jobs import records
from tests.support.mixed_jobs import keep_ledger, read_when_complete, run_jobs, shims_first
from tests.support.slurm import TOOLS

pytestmark = pytest.mark.needs(*TOOLS, "mpiexec.mpich")
# Each launch prints how many wrappers stand above its one rank.
APP = """#!/bin/sh
count=0 pid=$$
while [ $pid -gt 1 ]; do
  grep -qz 'hpctune-main$' /proc/$pid/cmdline && count=$((count + 1))
  pid=$(sed 's/.*) . //; s/ .*//' /proc/$pid/stat)
done
echo "$1 $count"
"""
SCRIPT = """
export HPCTUNE_MIN_RUNTIME=0 HPCTUNE_SLURM_COMMENT=1
srun ./app shimmed
scontrol show job $SLURM_JOB_ID | grep Comment= >comment
export HPCTUNE_SLURM_COMMENT=0
mpiexec -n 1 ./app mpiexec
HPCTUNE_DISABLE=1 srun hpctune run -- ./app disabled
hpctune run -- srun ./app prefixed
srun ./wraps-itself
HPCTUNE_MIN_RUNTIME=60 srun -N2 -n2 ./app brief | sort -u
srun hostname >/dev/null
"""


@pytest.fixture(scope="module")
def site():
    with hooked_cluster() as site:
        yield site


def test_every_kind_of_job_is_in_the_ledger_once(site):
    folder = keep_ledger(site)
    _, line_count = run_jobs(site, ["wrapped", "array", "cancelled"])
    lines = read_when_complete(folder, line_count)
    site.assert_as_before()
    site.configure("")
    assert len({(line["job"], line["node"]) for line in lines}) == len(lines) == line_count
    assert {(line["user"], line["partition"]) for line in lines} == {("nobody", "test")}
    assert sorted(line["array_task"][-2:] for line in lines if line["name"] == "array") == ["_1", "_2", "_3"]
    assert [line["claimed_tuned_s"] > 0 for line in lines if line["claimed_program"]] == [True, True]
    found = json.loads(subprocess.check_output(["hpctune", "usage", folder, "--json"]))
    assert (found["total"]["jobs"], found["total"]["tuned_jobs"]) == (5, 1)


def test_the_shims_wrap_each_launch_once_and_leave_the_trivial_ones_alone(site):
    (runs := site.work.parent / "runs").mkdir()
    runs.chmod(0o1777)
    (tools := site.work / "tools").mkdir()
    (tools / "mpiexec").symlink_to("/usr/bin/mpiexec.mpich")
    (tools / "hydra_pmi_proxy").symlink_to("/usr/bin/hydra_pmi_proxy")
    for name, text in (("app", APP), ("wraps-itself", "#!/bin/sh\nexec hpctune run -- ./app itself\n")):
        (site.work / name).write_text(text)
        (site.work / name).chmod(0o755)
    path = shims_first(site).replace("shims:", f"shims:{tools}:")
    script = SCRIPT.replace("\nsrun ./", "\nsrun -N1 -n1 ./").replace("srun hpctune", "srun -N1 -n1 hpctune")
    script = script.replace("-- srun", "-- srun -N1 -n1")
    allocation = "salloc", "--quiet", "-N2", "--comment=mine", "env", path, f"HPCTUNE_RUNS_DIR={runs}"
    output, errors = site.start(*allocation, "sh", "-ec", script).communicate()
    site.assert_as_before()

    assert output.splitlines() == [
        "shimmed 1",
        "mpiexec 1",
        "disabled 0",
        "prefixed 1",
        "itself 1",
        "brief 1",
    ], errors
    assert errors.count("details:") == 2  # of the two that the user wrapped
    assert "Comment=mine; hpctune: " in (site.work / "comment").read_text()
    home = runs / "nobody"
    assert (home.stat().st_uid, home.stat().st_mode & 0o777, len(list(home.iterdir()))) == (NOBODY, 0o700, 4)
    assert {(record.user, record.partition) for run in home.iterdir() for record in records(run)} == {
        ("nobody", "test")
    }

    oldest = min(home.iterdir())
    os.utime(oldest, (0, 0))
    prune = (Path(__file__).parents[2] / "slurm/crontab").read_text().splitlines()[-1].partition(" root ")[2]
    subprocess.run(
        prune.replace("/shared/hpctune/runs", str(runs)), shell=True, check=True, env={"PATH": "/usr/bin"}
    )
    assert len(list(home.iterdir())) == 3 and not oldest.exists()


def test_an_arrays_run_folders_are_found_by_task(site):
    submit = "sbatch", "--parsable", "--array=1-2", "--wrap", "srun hpctune run --quiet -- true"
    job_id = site.start(*submit).communicate()[0].strip()
    site.slurm.wait_until_idle()

    def report(target):
        return json.loads(subprocess.check_output(["hpctune", "report", target, "--json"], cwd=site.work))

    assert (len(report(job_id)["jobs"]), report(f"{job_id}_1")["job_id"]) == (2, str(int(job_id) + 1))
