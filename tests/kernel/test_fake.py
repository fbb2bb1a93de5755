"""What test_real.py runs on Linux itself, on the quick fake."""

import pytest

from hpctune.hardware.recovery import restore
from hpctune.privileged import grants
from tests.kernel import behaviours
from tests.kernel.nodes import QuickNode
from tests.kernel.sequences import live

pytestmark = pytest.mark.needs("root")


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(restore, "SETTLE_S", 0.005)
    monkeypatch.setattr(grants, "LAST_WRITE_S", 0.002)
    (node := QuickNode(tmp_path, monkeypatch)).reset()
    return node


@pytest.mark.parametrize("behaviour", behaviours.ALL)
def test_behaviour(node, behaviour):
    behaviour(node)


def test_caps_hotplug_kills_and_jobs_leave_the_node_as_it_was(node):
    assert [
        story
        for _, restored, story in (live(node, seed) for seed in (*range(8), 38, 69, 198))
        if not restored
    ] == []
