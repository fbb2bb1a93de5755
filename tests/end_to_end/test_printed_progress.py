"""--progress, on a job that is neither compiled nor Python."""

import subprocess

import pytest

from hpctune.sampling.progress.printed import WHOLE_PROGRAM
from tests.support.jobs import records, run, wrap

COUNT_TO = 'i=0; while [ $i -lt "$0" ]; do sleep 0.02; i=$((i + 1)); echo "step $i"; done'
PROGRESS = "--policy", "monitor", "--progress", r"step (\d+)"


def test_printed_steps_are_counted_and_a_pipe_gets_advice(tmp_path):
    (tmp_path / "out").write_text("step 9000 of an earlier job\n")
    with (tmp_path / "out").open("a") as output:
        job = subprocess.Popen(
            [*wrap(tmp_path / "file", *PROGRESS), "sh", "-c", COUNT_TO, "100"], stdout=output
        )
    piped = run(*wrap(tmp_path / "pipe", *PROGRESS), "sh", "-c", COUNT_TO, 100)
    assert (job.wait(), piped.returncode, piped.stdout.count("\n")) == (0, 0, 100)
    assert "--progress-file" in piped.stderr.splitlines()[0]
    (record,) = records(tmp_path / "file")
    (region,) = record.regions
    assert (region.path, region.work_unit, record.work_totals) == (WHOLE_PROGRAM, "step", {"step": 100})
    assert region.work_s / region.work > 0.02


@pytest.mark.long
def test_a_job_with_nothing_to_count_says_so_while_it_runs(tmp_path):
    command = [*wrap(tmp_path / "r", "--virtual-node"), "sh", "-c", "read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        assert "--progress 'step (\\d+)'" in job.stderr.readline()
        job.communicate("\n")
    assert any("--progress" in line for line in records(tmp_path / "r")[0].notices)
