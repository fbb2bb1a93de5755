import os
import signal
import subprocess
import sys

import pytest

from hpctune.analysis.phases import workers as phases_workers
from hpctune.analysis.phases.workers import free_bytes, map_in_workers, worker_count
from hpctune.model.errors import HpctuneError

GIB = 1 << 30
WAITING = """
import os, signal
from hpctune.analysis.phases import workers as phases_workers
phases_workers.worker_count = lambda *_: 2
phases_workers.map_in_workers(lambda _: (os.write(1, b"w"), signal.pause()), range(16))
"""


def test_a_killed_worker_is_one_line(monkeypatch):
    monkeypatch.setattr(phases_workers, "worker_count", lambda *_: 2)
    assert map_in_workers(abs, range(-9, 0)) == list(range(9, 0, -1))
    with pytest.raises(HpctuneError, match="worker process was killed"):
        map_in_workers(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(16))


def test_workers_end_with_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", WAITING], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.read(2) == b"ww"
        parent.kill()
        assert parent.stdout.read() == b""  # the pipe ends only once no worker holds it


@pytest.mark.parametrize(
    ("nodes", "free", "workers"), [(8, 99, 1), (1000, 99, 64), (1000, 4, 5), (1000, 0, 1)]
)
def test_workers_are_limited_by_nodes_cores_and_memory(nodes, free, workers):
    assert worker_count(nodes, 64, free * GIB) == workers


@pytest.mark.parametrize(
    ("line", "limit", "free"),
    [
        ("0::/a/b", "a/memory.max", 2),
        ("4:memory:/a/b", "memory/a/memory.limit_in_bytes", 2),
        ("0::/c", "a/memory.max", 8),
    ],
)
def test_a_control_group_above_limits_the_memory(tmp_path, line, limit, free):
    files = {
        "proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {8 << 20} kB\n",
        "proc/self/cgroup": line,
        "sys/fs/cgroup/a/b/memory.max": "max\n",
        f"sys/fs/cgroup/{limit}": f"{2 * GIB}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == free * GIB
