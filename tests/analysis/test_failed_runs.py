"""A run that failed, was stopped or was killed has done less work, so it is never a saving."""

import pytest

from hpctune.analysis.comparison.changes import compare_groups
from hpctune.analysis.comparison.repeats import find_repeats
from hpctune.model.errors import HpctuneError
from hpctune.store.run_folder.reader import open_run
from hpctune.views.comparison import Comparison
from hpctune.views.report.many_runs import job_list, job_listings
from hpctune.views.tariff import Tariff
from tests.support.runs import STARTED_UNIX_S, write_node


@pytest.fixture
def compared(tmp_path):
    """A run of two nodes that completed, and one of a third of its length whose second node ended so."""

    def write(turns=1, **ending):
        for rank, node in enumerate(("n1", "n2")):
            write_node(tmp_path / "good", node, turns=3, ranks=(rank,))
            fields = {"started_unix_s": STARTED_UNIX_S + 100} | (ending if rank else {})
            write_node(tmp_path / "short", node, turns=turns, ranks=(rank,), **fields)
        return tmp_path / "good", tmp_path / "short"

    return write


@pytest.mark.parametrize(
    ("ending", "word"),
    [({"exit_status": 4}, "failed"), ({"interrupted": True}, "signal"), ({"exit_status": None}, "unknown")],
)
def test_no_view_gives_a_change_or_a_saving(compared, ending, word):
    good, short = compared(**ending)
    pair = Comparison(open_run(good), open_run(short))
    assert set(pair.changes.values()) == {None} and word in " ".join(pair.cautions)
    with pytest.raises(HpctuneError, match="status 0"):
        compare_groups(find_repeats([str(short)]), find_repeats([str(good)]))
    jobs = job_list([open_run(short)], Tariff())
    assert jobs["total"]["saved_j"] is None and job_listings(jobs, Tariff())[0].rows[0][0].endswith("*")


def test_statuses_that_were_not_seen_are_named_beside_the_change(compared):
    good, short = compared(turns=3, ranks_without_status=3)
    pair = Comparison(open_run(good), open_run(short))
    groups = compare_groups(find_repeats([str(short)]), find_repeats([str(good)]))
    assert pair.changes["energy_percent"] == pytest.approx(0)
    assert all("exit status of some ranks" in " ".join(view.cautions) for view in (pair, groups))


def test_a_far_shorter_run_whose_statuses_were_not_seen_is_not_compared(compared):
    good, short = compared(ranks_without_status=3)
    assert set(Comparison(open_run(good), open_run(short)).changes.values()) == {None}
    with pytest.raises(HpctuneError, match="may have failed"):
        compare_groups(find_repeats([str(short)]), find_repeats([str(good)]))
