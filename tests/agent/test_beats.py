"""A job that is old enough for longer beats."""

import os
import signal
import statistics
import subprocess
import time

import pyarrow.parquet as pq
import pytest

from tests.support import fake_node
from tests.support.jobs import descendants, records, wrap


@pytest.mark.long
@pytest.mark.needs("gcc")
def test_an_older_job_is_woken_less_often_and_a_suspension_is_still_noticed(tmp_path, programs):
    folder, node = tmp_path / "r", fake_node.small(tmp_path / "node", cpus=os.cpu_count())
    command = [*wrap(folder, "--policy", "static", "--uncore-mhz", 1800), programs / "job", "0", "steady"]
    with (
        node.powered(),
        subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | node.environ) as job,
    ):
        time.sleep(75)
        pid = descendants(job.pid)["job"]
        for number, wait_s in (signal.SIGSTOP, 6), (signal.SIGCONT, 3):
            os.kill(pid, number)
            time.sleep(wait_s)

    (record,) = records(folder)
    assert 3.5 < record.account.suspended_s < 8
    rows = pq.read_table(folder / "power").to_pylist()
    late = [row["interval_s"] for row in rows if row["time"].timestamp() > record.started_unix_s + 65]
    assert statistics.median(late) == pytest.approx(1.0, abs=0.1)
