import pytest

from hpctune.power_logs.log import read_power_logs
from hpctune.power_logs.options import LogOptions


@pytest.fixture
def saved(tmp_path):
    def save(contents, name="log.csv"):
        path = tmp_path / name
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return path

    return save


@pytest.fixture
def read(saved):
    """Reads a one-node log with these contents, and these options."""

    def read_one(contents, **options):
        (log,) = read_power_logs(saved(contents), LogOptions(**options))
        return log

    return read_one
