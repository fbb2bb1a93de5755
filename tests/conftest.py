import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.faults import build
from tests.support.hooked import public_folder
from tests.support.slurm import cluster

TESTS = Path(__file__).parent
# What `--quick` leaves out: tests that start real jobs or daemons, and those that compute for seconds.
NOT_QUICK = (
    "agent", "doctor", "end_to_end", "faults", "gpus", "kernel", "privileged", "protocol", "rank", "release",
    "test_examples.py", "sampling/test_marks.py", "sampling/python/test_counters.py",
    "sampling/python/test_frames.py", "simulation/virtual", "policies/guarded",
    "control/test_account.py", "control/test_bound.py", "control/test_many_nodes.py",
    "phases/test_commands.py", "phases/test_default_method.py", "phases/test_model_file.py",
    "power_logs/test_databases.py", "power_logs/test_pieces.py",
)  # fmt: skip

# A shell starts a background command with these ignored, and the tests' jobs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that start no job and are fast")


def pytest_configure(config):
    examples = 10 if config.getoption("quick") else 50
    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=examples, database=None)
    settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and any(collection_path == TESTS / name for name in NOT_QUICK):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if not any(map(item.get_closest_marker, ("needs", "long")))]


def pytest_runtest_setup(item):
    """`needs("gcc", "root")`: a missing tool skips the test, except under CI, which installs them all."""
    if item.get_closest_marker("long") and not os.environ.get("HPCTUNE_TESTS_LONG"):
        pytest.skip("runs under scripts/test-long")
    for mark in item.iter_markers("needs"):
        for tool in mark.args:
            if not (os.geteuid() == 0 if tool == "root" else shutil.which(tool)):
                (pytest.fail if os.environ.get("HPCTUNE_TESTS_NEED_ALL") else pytest.skip)(f"needs {tool}")


@pytest.fixture(autouse=True)
def _private_state(monkeypatch):
    """Keep every test away from the real node, and from the user's settings and learned maps."""
    for name in [name for name in os.environ if name.startswith(("HPCTUNE_", "SLURM_"))]:
        if not name.startswith("HPCTUNE_TESTS_"):
            monkeypatch.delenv(name)
    with tempfile.TemporaryDirectory(prefix="ht", ignore_cleanup_errors=True) as folder:
        for name in (
            "HPCTUNE_RUN_DIR",
            "HPCTUNE_SYSFS_ROOT",
            "HPCTUNE_DEV_ROOT",
            "XDG_STATE_HOME",
            "XDG_CONFIG_HOME",
        ):
            Path(folder, name.lower()).mkdir(mode=0o700)
            monkeypatch.setenv(name, str(Path(folder, name.lower())))
        monkeypatch.setenv("HPCTUNE_SITE_CONFIG", str(Path(folder, "site.toml")))
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        yield


@pytest.fixture(scope="session")
def slurm():
    """The two-node cluster, shared by all tests. Mark them `needs(*tests.support.slurm.TOOLS)`."""
    with cluster() as running:
        yield running


@pytest.fixture(scope="session")
def programs():
    """The folder of the fault campaign's compiled job. Mark its tests `needs("gcc")`."""
    with public_folder() as folder:
        yield build(folder)
