import os
import random
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.agent.per_step import StepWatch
from hpctune.config.run_options import RunOptions
from hpctune.model.settings import Setting
from hpctune.policies.per_step import StepSeries
from hpctune.rank.per_step import plan_step
from hpctune.slurm.queries import joules_per_node
from hpctune.store import step_series
from hpctune.store.records import RegionRecord
from hpctune.store.step_series import StepRecord
from tests.support import fake_node
from tests.support.fake_node import CPU
from tests.support.runs import COMPUTE, DOMAINS, make_record

MHZ = tuple(range(1000, 3001, 200))
LINE = ["env", "A=1", "srun", "-n4", "/bin/true", "--cpu-freq=its-own"]


def cost(mhz, bound_share):
    return 1 + bound_share * (3000 / mhz - 1), 150 + 150 * (mhz / 3000) ** 2


def series(bound_share, seed, node_spread=0.0, metered=True):
    luck, history, truth = random.Random(seed), [], []
    for number in range(12):
        asked = StepSeries(history, ["core"]).choose(5) if history else Setting()
        time, watts = cost(asked.get("core", 3000), bound_share)
        seen_w = watts * luck.gauss(1, 0.02) * (1 + node_spread * (number % 2)) if metered else None
        fields = {"node": str(number % 2), "asked": asked, "watts": seen_w, "runtime_s": time}
        history.append(
            StepRecord(steps_mhz={"core": MHZ}, time_per_work_s={"a": time * luck.gauss(1, 0.02)}, **fields)
        )
        truth.append((time, time * watts / 300))
    return truth, history


@given(st.floats(0, 1), st.integers(0, 99))
def test_the_series_keeps_the_bound(bound_share, seed):
    assert fmean(time for time, _ in series(bound_share, seed)[0]) < 1.06


@pytest.mark.parametrize("node_spread", [0, 0.08])
def test_a_program_that_waits_for_memory_gets_most_of_its_saving(node_spread):
    best = 1 - cost(1400, 0.04)[0] * cost(1400, 0.04)[1] / 300
    saved = fmean(1 - energy for seed in range(10) for _, energy in series(0.04, seed, node_spread)[0][-3:])
    assert saved > 0.8 * best


def test_with_no_meter_it_times_a_few_settings_and_then_asks_for_none():
    _, history = series(0.04, 1, metered=False)
    effects = StepSeries(history, ["core"]).effects()
    assert (len(effects), {effect.energy for effect in effects}, history[-1].asked) == (4, {None}, Setting())


@pytest.fixture
def step(tmp_path, monkeypatch):
    """Plans a step, plays Slurm's part on a fake node, and gives the line and the closing remark."""
    node = fake_node.small(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    def step(honours=True, governors="UserSpace,Performance", line=LINE, metered=True, **options):
        answer = f"echo 'CpuFreqGovernors = {governors}'" if governors else "exit 1"
        (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{answer}")
        (tmp_path / "scontrol").chmod(0o755)
        command, options = plan_step(line, RunOptions(policy="per-step", **options))
        mhz = options.core_mhz if honours and options.core_mhz else 3000
        khz = honours(1000 * mhz) if callable(honours) else 1000 * mhz
        node.put(f"{CPU}/cpufreq/policy0", scaling_max_freq=khz)
        (watch := StepWatch(node.roots, options, frozenset({0}))).look()
        time, watts = cost(mhz, 0.04)
        regions = [RegionRecord(COMPUTE, 10 * time, None, "visit", 10, 10, 10 * time)]
        record = make_record(
            runtime_s=10 * time,
            energy_j=10 * time * watts if metered else None,
            domains=DOMAINS,
            regions=regions,
            finished=True,
            exit_status=0,
        )
        return command, watch.conclude(record)

    step.node = node
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    return step


def test_later_steps_get_a_frequency_and_an_estimate(step):
    first, second = step(), step()
    assert first[0] == LINE and "own clocks" in first[1]
    assert second[0][3].startswith("--cpu-freq=") and second[0][:3] + second[0][4:] == LINE
    assert "estimated" in second[1] and "% energy" in second[1]
    assert step(line=[*LINE, "another input"])[0][3] == "-n4"


def test_a_users_own_frequency_stands_and_teaches_nothing(step, monkeypatch):
    step(case="c")
    own = ["srun", "--cpu-freq", "high", "/bin/true"]
    assert step(line=own, case="c")[0] == own
    monkeypatch.setenv("SLURM_CPU_FREQ_REQ", "low")
    assert (step(case="c")[0], len(step_series.load("true c"))) == (LINE, 1)


def test_a_site_that_ignores_the_request_is_noticed_and_no_longer_asked(step, capfd):
    steps = [step(honours=False) for _ in range(5)]
    assert "did not apply" in steps[1][1] and steps[-1][0] == LINE
    assert "ignores the requests" in capfd.readouterr().err


def test_only_a_governor_that_the_site_allows_is_asked_for(step):
    step()
    assert step(governors="OnDemand")[0] == LINE
    assert any(step(governors="Performance")[0][3].endswith(":performance") for _ in range(2))


def slurms_rounding(khz, lowest=1200000, highest=3000000):
    """As Slurm's cpu_frequency.c rounds where the driver lists no frequencies."""
    steps = [lowest + (highest - lowest) // 63 * number for number in range(63)] + [highest]
    return next(step for step in steps if step >= khz)


@pytest.mark.parametrize(("asked", "applied"), [(1300, 1314), (2900, 2914), (800, 1200)])
@pytest.mark.parametrize("has_reference", [True, False])
def test_a_step_is_booked_at_the_clock_that_slurm_rounded_it_to(step, asked, applied, has_reference):
    if has_reference:
        step(case="c")
    step(honours=slurms_rounding, core_mhz=asked, case="c")
    last = step_series.load("true c")[-1]
    assert (last.honoured, last.asked) == (True, Setting(core=applied))
    assert min(last.steps_mhz["core"]) == (1200 if asked == 800 else 800)


@pytest.mark.parametrize(("conf", "asks"), [(None, True), ("CpuFreqGovernors=OnDemand", False)])
def test_with_no_answer_from_scontrol_slurm_conf_or_its_defaults_decide(step, tmp_path, conf, asks):
    step.node.put(f"{CPU}/cpufreq/policy0", scaling_available_governors="performance powersave")
    if conf:
        (tmp_path / "slurm.conf").write_text(conf)
    step()
    assert step(governors=None)[0][3].endswith(":performance") == asks


def test_with_no_meter_the_energy_of_ended_steps_comes_from_sacct(step, tmp_path, monkeypatch):
    lines = [
        "7|RUNNING|4|",
        "7.0|COMPLETED|4|12000",
        "7.1|COMPLETED|4|18446744073709551614",
        "7.2|RUNNING|4|50",
    ]
    (tmp_path / "sacct").write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for number in range(3):
        monkeypatch.setenv("SLURM_STEP_ID", str(number))
        remark = step(metered=False, case="c")[1]
    stored = step_series.load("true c")
    filled = step_series.with_accounting(stored, lambda names: joules_per_node(os.environ, names))
    assert [[record.watts for record in each] for each in (stored, filled)] == [[None] * 3, [300, None, None]]
    assert "% energy" not in remark
    with (tmp_path / "sacct").open("a") as script:
        script.write("echo '7.1|COMPLETED|4|11000'\n")
    monkeypatch.setenv("SLURM_STEP_ID", "3")
    assert "% energy" in step(metered=False, case="c")[1]


def test_the_stored_sample_opens_though_a_line_is_torn():
    path = step_series.file_for("c")
    os.makedirs(path.parent)
    path.write_bytes((Path(__file__).parents[1] / "formats/steps-v1.jsonl").read_bytes() + b'\n{"vers')
    assert [record.asked for record in step_series.load("c")] == [Setting(core=2000)]
