from itertools import pairwise

import pytest

from hpctune.agent.power_log import PowerLog
from hpctune.control.energy import EnergyHistory
from hpctune.hardware.meters import open_meters
from tests.support.fake_node import FakeNode

DRAM = "devices/virtual/powercap/intel-rapl/intel-rapl:0/intel-rapl:0:0/energy_uj"


def test_what_was_drawn_during_a_gap_reaches_the_record_but_is_no_spike_to_the_core(tmp_path):
    node = FakeNode(tmp_path).rapl("0", "package-0", 100).rapl("0:0", "dram", 10)
    log, history = PowerLog(open_meters(node.roots, print), None, 0.0), EnergyHistory(0.0, 0.0)
    times_s = [step / 2 for step in range(9)]
    for now_s in times_s:
        node.advance(0.5 if now_s else 0)
        if 1 < now_s <= 2:
            node.path(DRAM).write_text("")
        log.sample(now_s)
        for reading, time_s in log.take_readings(now_s):
            history.add(time_s, reading.total_j)
    watts = [history.watts(*span) for span in pairwise(times_s)]
    assert watts == [None] * 5 + [pytest.approx(110)] * 3
    assert log.metered_j == pytest.approx(440)
    assert history.total_j + 110 * history.unmetered_s == pytest.approx(440)
