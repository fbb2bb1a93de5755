import json
import math
import random

import pytest

from hpctune.analysis.comparison import changes
from hpctune.cli.app import main
from hpctune.store.records import RegionRecord
from hpctune.store.run_folder.writer import RunWriter
from tests.support.hooked import hooked_cluster
from tests.support.runs import COMPUTE, DOMAINS, STARTED_UNIX_S, Domain, make_record, tuned_account
from tests.support.slurm import TOOLS


def write(folder, turn, seconds, watts, node_w=None, work=None, **fields):
    domains = DOMAINS[:1] + [Domain("ipmi", "IPMI DCMI", False)] * bool(node_w)
    regions = [RegionRecord(COMPUTE, seconds, None, "visit", work / 2, 9, seconds / 2)] if work else []
    record = make_record(
        "secret-host",
        started_unix_s=STARTED_UNIX_S + 1000 * turn,
        runtime_s=seconds,
        energy_j=seconds * watts,
        domains=domains,
        power_offset_w=50.0 * bool(node_w),
        regions=regions,
        command=["/home/secret/app"],
        **{"finished": True, "exit_status": 0} | fields,
    )
    rows = [(seconds, seconds, domain.name, w) for domain, w in zip(domains, (watts, node_w), strict=False)]
    RunWriter(folder / f"secret-{turn}", record).flush(record, rows, [])
    return str(folder / f"secret-{turn}")


def compare(capsys, runs, baseline):
    assert main(["compare", *runs, "--against", *baseline, "--json"]) == 0
    printed = capsys.readouterr().out
    assert "secret" not in printed
    assert main(["compare", *runs, f"--against={baseline[0]}", *baseline[1:]]) == 0
    return json.loads(printed), capsys.readouterr().out


@pytest.mark.parametrize(("claimed", "agrees"), [(10, True), (20, False)])
def test_the_whole_node_meter_judges_the_claim(tmp_path, capsys, claimed, agrees):
    drifts = enumerate((1.0, 1.1, 1.21))  # of the machine, which pairs cancel
    bare, tuned = [], []
    for pair, drift in drifts:
        bare.append(write(tmp_path, 2 * pair, 100 * drift, 200, 400))
        account = tuned_account(102 * drift, 102 * drift * 150, saved=claimed)
        tuned.append(write(tmp_path, 2 * pair + 1, 102 * drift, 150, 352 + pair, account=account, tuned=True))
    found, shown = compare(capsys, tuned, bare)
    assert (found["meter"], found["paired"], found["claim_agrees"]) == ("IPMI", True, agrees)
    assert found["time"] == pytest.approx({"percent": 2, "low": 2, "high": 2})
    assert found["energy"]["percent"] == pytest.approx(100 * (1.02 * 353 / 400 - 1), abs=0.01)
    assert ("NOT agree" in shown) != agrees


def test_runs_of_unequal_length_are_compared_by_their_work_and_a_failed_one_is_left_out(tmp_path, capsys):
    bare = [write(tmp_path, turn, work, 200, work=work) for turn, work in enumerate((50, 100))]
    tuned = [write(tmp_path, 2 + turn, 1.05 * work, 160, work=work) for turn, work in enumerate((300, 200))]
    found, _ = compare(capsys, [*tuned, write(tmp_path, 9, 1, 1, exit_status=1)], bare)
    assert (found["per_unit_of_work"], found["meter_is_independent"], found["paired"]) == (True, False, False)
    assert (found["time"]["percent"], found["energy"]["percent"]) == pytest.approx((5, -16))
    assert "Left out" in found["cautions"][0]


def test_what_cannot_be_compared_gets_one_line(tmp_path, capsys):
    real, modelled = write(tmp_path, 0, 9, 9), write(tmp_path, 1, 9, 9, simulated=True)
    for words in ([real, "--against", modelled], [real, "--against", real], [real], [real] * 3):
        assert main(["compare", *words]) == 2
        assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("paired", [True, False])
def test_the_interval_holds_the_truth_nineteen_times_in_twenty(paired):
    luck, held = random.Random(1), 0
    for _ in range(1000):
        a, b = (
            [luck.gauss(mean, spread) for _ in range(4)]
            for mean, spread in ((math.log(0.9), 0.03), (0, 0.01))
        )
        change = changes._change(a, b, paired)
        held += change.low < -10 < change.high
    assert 930 <= held <= 975


@pytest.mark.needs(*TOOLS)
def test_the_shipped_script_measures_bare_and_tuned_runs_from_outside():
    with hooked_cluster() as site:
        script = site.work.parent / "prefix/share/hpctune/slurm/evidence.sbatch"
        options = "--export=ALL,EVIDENCE_PAIRS=2,EVIDENCE_REST=0,EVIDENCE_WORK=wc -l"
        site.start("sbatch", "-N2", options, script, "srun", "sh", "-c", "echo; sleep 0.6").communicate()
        site.assert_as_before()
        (result,) = site.work.glob("evidence-*.json")
        found = json.loads(result.read_text())
        assert len(list(site.work.glob("evidence-*/*/run"))) == 2
    assert (len(found["runs"]), len(found["against"]), found["paired"], found["node_count"]) == (
        2,
        2,
        True,
        2,
    )
    for run in found["runs"] + found["against"]:
        assert (run["work"], run["energy_j"] / run["time_s"]) == (2, pytest.approx(2 * (110 + 70), rel=0.2))


def test_a_run_that_counted_no_step_is_compared_as_a_whole(tmp_path, capsys):
    baseline = write(tmp_path, 0, 100, 200, work_totals={"step": 0.0})
    found, _ = compare(capsys, [write(tmp_path, 1, 110, 200, work_totals={"step": 9.0})], [baseline])
    assert (found["per_unit_of_work"], found["time"]["percent"]) == (False, 10)
