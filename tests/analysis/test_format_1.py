import pytest
from msgspec.structs import replace

from hpctune.analysis.job import JobSummary
from hpctune.model.account import Estimate
from hpctune.store.records import Format1Saving
from hpctune.store.run_folder.reader import open_run
from tests.support.runs import node_data, write_node

OLD = {"version": 1, "account": None, "turns": 1}


def outcome(percent, low, high, nodes_pooled=1):
    return Format1Saving(Estimate(percent, low, high), Estimate(2, 1, 3), nodes_pooled)


def job(*outcomes, **options):
    return JobSummary(
        node_data(f"n{n}", format_1_saving=each, **OLD | options)[0] for n, each in enumerate(outcomes)
    )


def test_a_pooled_saving_is_taken_once():
    assert job(outcome(1, 0, 2), outcome(7, 6, 8, nodes_pooled=2)).saved == Estimate(7, 6, 8)


def test_separate_savings_are_weighted_by_energy():
    small = node_data(format_1_saving=outcome(4, 0, 8), power_offset_w=0, **OLD)[0]
    large = replace(small, node="n2", energy_j=3 * small.energy_j, format_1_saving=outcome(8, 4, 12))
    assert JobSummary([small, large]).saved == Estimate(7, 3, 11)


@pytest.mark.parametrize("others", [[Format1Saving()] * 7, []], ids=["untuned", "missing"])
def test_the_saving_of_one_node_in_eight_is_not_the_jobs(others):
    saved = job(outcome(11.9, 11, 13), *others, node_count=8).saved
    assert saved.percent == pytest.approx(1.66, abs=0.01)
    assert saved.low < 0  # the other seven waited for it


def test_a_saving_is_withheld_if_tuning_stopped_early(tmp_path):
    write_node(tmp_path, format_1_saving=outcome(14.9, 14, 16), notices=["tuning stopped early: EIO."], **OLD)
    (path,) = tmp_path.glob("nodes/*")
    path.write_text(path.read_text().replace('"outcome"', '"unused"').replace("format_1_saving", "outcome"))
    assert next(open_run(tmp_path).records()).format_1_saving.saving.percent == 14.9
    stopped = JobSummary(open_run(tmp_path).records())
    assert (stopped.saved, stopped.saved_j, stopped.tuned_share) == (None, None, None)
