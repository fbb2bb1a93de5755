import errno
import threading

import pytest

from hpctune.agent import recorder, setup
from hpctune.agent.costs import OwnCosts
from hpctune.agent.driver import Driver
from hpctune.agent.notice_log import NoticeLog
from hpctune.agent.power_log import PowerLog
from hpctune.agent.schedule import power_rate_hz
from hpctune.config.run_options import RunOptions
from hpctune.hardware import knobs
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.meters import Meters, open_meters
from hpctune.hardware.meters.choice import Choice
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.model import events
from hpctune.model.account import job_saving
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice
from hpctune.policies.static import StaticPolicy
from hpctune.protocol.messages import Costs
from hpctune.store.records import NodeRecord
from hpctune.store.run_folder.reader import open_run
from hpctune.store.run_folder.writer import RunWriter
from tests.support import fake_node
from tests.support.fake_kernel import FakeKernel
from tests.support.fake_node import CPU

REGION = ("main", "solve")


def drive(node, options, notices):
    """A driver with one rank in a region, as the agent makes it."""
    meters = open_meters(node.roots, notices.append)
    held = setup.knobs_for(options, node.roots, meters, None, notices.append)
    driver = Driver(held, PowerLog(meters, 0.0, 0.0), 0.0, notices.append)
    driver.core.use(setup.policy_for(options, held.grid, True, None, "", notices.append))
    driver.tell([events.RankSeen(0, frozenset({0}), 0), events.RegionEntered(0, 0.01, REGION)], 0.01)
    return driver


def test_a_new_axis_is_one_back_end_and_one_line(tmp_path, monkeypatch):
    node = fake_node.small(tmp_path).put("fabric", max=2000000, min=500000)
    before, notices, folder = node.state(), [], node.path("fabric")

    def find(roots):
        limits = {"max_path": folder / "max", "min_path": folder / "min"}
        own = {"own_max_khz": 2000000, "own_min_khz": 500000}
        return [Knob(name="fabric", driver="made up", steps_khz=(1000000, 1500000, 2000000), **limits, **own)]

    monkeypatch.setitem(knobs.AXES, "fabric", knobs.AxisKind("package", (find,)))
    node.counters[next(iter(node.counters))][0] = lambda: int(node.get("fabric/max")) / 20000
    driver = drive(node, RunOptions(), notices)
    for tick in range(1, 600):  # the cores matter to the speed, and only the fabric to the power
        now_s, work, since_s = 0.01 + tick / 10, 0.0, tick / 10 - 0.09
        while since_s < now_s:  # As in the agent, a switch is made when it is due.
            until_s = min(now_s, driver.next_switch_s)
            work += (until_s - since_s) * node.core_cap(0) / 3e5
            node.advance(until_s - since_s)
            driver.tell([], since_s := until_s)
        driver.tell(
            [events.Window(0, REGION, "step", now_s - 0.1, now_s, work)], now_s, None if tick % 5 else now_s
        )
    account, outcome = driver.results(now_s)
    driver.stop(now_s)

    assert outcome.maps[0].chosen["fabric"] == 1000
    assert job_saving([(account, 0.0)]).energy.percent > 25
    assert (notices, node.state()) == ([], before)


def test_an_axis_that_fails_is_dropped_and_the_other_is_learned_anew(tmp_path, monkeypatch):
    node, notices = fake_node.small(tmp_path), []
    kernel, before = FakeKernel(node, monkeypatch, delay_s=0), node.state()
    node.counters[next(iter(node.counters))][0] = lambda: node.uncore_cap() / 24000
    driver, truly_saved_j = drive(node, RunOptions(), notices), 0.0
    driver.start(
        lambda grid: setup.policy_for(RunOptions(), grid, True, None, "", notices.append), lambda: None
    )
    for tick in range(1, 900):
        now_s = 0.01 + tick / 10
        kernel.policies[0].request["max"] = 3000000 if tick > 300 else kernel.policies[0].request["max"]
        kernel.failing = (
            {node.path(f"{CPU}/cpufreq/policy0/scaling_max_freq"): errno.EPERM} if tick > 300 else {}
        )
        kernel.settle()
        node.advance(0.1)
        truly_saved_j += 10 - node.uncore_cap() / 240000
        while driver.is_starting:
            driver.tell([], now_s - 0.1)
        window = events.Window(0, REGION, "step", now_s - 0.1, now_s, 1.0)
        driver.tell([window], now_s, None if tick % 5 else now_s)
    assert truly_saved_j > 0.3 * 100 * now_s
    low_j, high_j = job_saving([(driver.results(now_s)[0], 0.0)]).saved_j[1:]
    driver.stop(now_s)

    assert 0.95 * low_j < truly_saved_j < 1.05 * high_j
    assert [notice.line.split(":")[0] for notice in notices] == ["the core clock is no longer tuned"]
    assert node.state() == before


def test_a_policy_that_fails_costs_only_the_tuning(tmp_path, monkeypatch):
    node, notices = fake_node.small(tmp_path), []
    before = node.state()
    driver = drive(node, RunOptions(policy="static", core_mhz=1500), notices)
    assert node.core_cap(0) == 1500000
    monkeypatch.setattr(StaticPolicy, "request", lambda *_: 1 / 0)
    driver.tell([], 1.0, 1.0)
    assert [notice.kind for notice in notices] == ["stopped"]
    assert node.state() == before
    assert not driver.results(2.0)[0].compared


@pytest.mark.parametrize(
    ("scope", "period_s", "reason"),
    [
        (Scope.GPU, 0.1, "does not see the core or uncore"),
        (Scope.PLATFORM, 0.1, "too slow"),
        (Scope.MODULE, 1, "too slow"),
    ],
)
def test_no_axis_is_tuned_on_a_meter_that_cannot_see_it(tmp_path, scope, period_s, reason):
    node, meter = fake_node.small(tmp_path), Meter("m-0", "a meter", scope, Reading, period_s=period_s)
    meters = Meters(node.roots, Choice([meter], {}), pytest.fail)
    with pytest.raises(HpctuneError, match=reason):
        setup.knobs_for(RunOptions(), node.roots, meters, None, pytest.fail)
    assert setup.knobs_for(RunOptions(policy="static"), node.roots, meters, None, pytest.fail).restore() == []


def test_tune_picks_axes_however_it_is_typed_and_names_a_wrong_one(tmp_path):
    node = fake_node.small(tmp_path)
    driver = drive(node, RunOptions(tune=" Uncore,", policy="static", core_mhz=1500, uncore_mhz=1500), [])
    assert (node.core_cap(0), node.uncore_cap()) == (3000000, 1500000)
    driver.restore()
    with pytest.raises(HpctuneError, match="'cores': use core, uncore"):
        drive(node, RunOptions(tune="cores"), [])


def test_the_core_hears_of_a_gap_and_a_frozen_meter_gives_no_zero(tmp_path):
    node = fake_node.small(tmp_path)
    log, totals_j = PowerLog(open_meters(node.roots, lambda notice: None), 70, 0.0), []
    for tenth in range(60):
        totals_j.append(log.take_readings(0.1 + tenth / 10)[-1][0].total_j)
        node.advance(0 if tenth < 2 or 30 <= tenth < 40 else 0.1)
    assert totals_j[:3] == [None] * 3
    assert totals_j[25] - totals_j[5] == pytest.approx(2 * 110)
    assert totals_j[35:41] == [None] * 6 and totals_j[45]


def test_rows_that_a_hung_file_system_costs_are_counted(tmp_path, monkeypatch):
    hung, answers, flush = threading.Event(), threading.Event(), RunWriter.flush
    monkeypatch.setattr(recorder, "MAX_WAITING_FLUSHES", 2)
    monkeypatch.setattr(RunWriter, "flush", lambda *all_: (hung.set(), answers.wait(), flush(*all_)))
    writing = recorder.Recorder(tmp_path, pytest.fail)
    for second in range(1, 11):
        record = NodeRecord(run_id="r", node="n", finished=second == 10)
        writing.flush(record, [(second, 1.0, "package-0", 100.0)], [])
        hung.wait()
    answers.set()
    writing.done.result()
    assert next(iter(open_run(tmp_path).records())).rows_lost == 6


@pytest.mark.parametrize(("queued_s", "taken_s"), [(0.0, 0.0), (0.1, 0.1), (5.0, 0.5), (None, 0.5)])
def test_cpu_time_on_a_spare_core_does_not_count_as_slowdown(queued_s, taken_s):
    costs = OwnCosts()
    costs.add(0, Costs(10, 0.2, 0.01, queued_s), agent_cpu_s=0.3, elapsed_s=10, simulated_s=0)
    news = costs.take_news()
    assert (news.in_step_s, news.at_random_s) == pytest.approx((taken_s, 0.01))
    assert costs.take_news().in_step_s == 0
    assert costs.cpu_percent(0.3) == pytest.approx(5)


def test_the_waiting_that_stands_for_a_lower_frequency_is_not_overhead():
    costs = OwnCosts()
    for turn in 1, 2:
        costs.add(0, Costs(10 * turn, 0.2 * turn, 0, 0.6), 0.3 * turn, 10 * turn, simulated_s=0.5 * turn)
    assert costs.take_news().in_step_s == pytest.approx(0.2)


@pytest.mark.parametrize(("queued_s", "taken_s"), [(0.0, 0.0), (0.25, 0.5), (5.0, 1.0)])
def test_the_last_report_is_charged_like_the_one_before(queued_s, taken_s):
    costs = OwnCosts()
    costs.add(0, Costs(4, 0.2, 0, queued_s), agent_cpu_s=0.3, elapsed_s=4, simulated_s=0)
    costs.add(0, Costs(8, 0.4, 0, None), agent_cpu_s=0.6, elapsed_s=8, simulated_s=0)
    assert costs.take_news().in_step_s == pytest.approx(taken_s)


@pytest.mark.parametrize(
    ("is_tuned", "lag_s", "rates_hz"),
    [(False, 0, [10, 10, 2]), (True, 0, [10, 2, 1]), (True, 0.1, [10, 10, 1])],
)
def test_a_tuned_node_with_a_quick_meter_soon_logs_only_at_its_beats(is_tuned, lag_s, rates_hz):
    assert [power_rate_hz(age_s, is_tuned=is_tuned, meter_lag_s=lag_s) for age_s in (1, 30, 90)] == rates_hz


def test_a_failed_restore_is_told_after_a_flood_of_other_notices():
    log = NoticeLog("n1")
    for kind in "meter", "restore":
        for number in range(100):
            log.add(Notice(kind, f"{kind} {number}"))
    assert [line for _, line in log.notices][19:] == ["meter 19", "restore 0"]


@pytest.mark.parametrize(("is_refused", "start"), [(False, "tuning only in part"), (True, "not tuning")])
def test_a_job_that_is_not_tuned_is_not_told_that_it_is_in_part(tmp_path, monkeypatch, is_refused, start):
    def refuse(*_, **__):
        raise HpctuneError("the job does not hold the whole node")

    node, notices = fake_node.small(tmp_path), []
    meters = open_meters(node.roots, notices.append)
    monkeypatch.setattr(meters, "sees", lambda scope: scope == "cpu")
    if is_refused:
        monkeypatch.setattr(setup, "take_knobs", refuse)
    held = setup.knobs_or_notice(RunOptions(), node.roots, meters, None, notices.append, is_capped=False)
    if held:
        held.restore()
    assert [notice.line.split(":")[0] for notice in notices] == [start]
