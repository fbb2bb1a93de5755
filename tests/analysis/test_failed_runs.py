"""A run that failed, was stopped or was killed has done less work, so it is never a saving."""

import json

import pytest

from hpctune.analysis.comparison.changes import compare_groups
from hpctune.analysis.comparison.repeats import find_repeats
from hpctune.cli.app import main
from hpctune.model.errors import HpctuneError
from hpctune.store.run_folder.reader import open_run
from hpctune.views.comparison import Pair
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
def test_no_view_gives_a_change_or_a_saving(compared, capsys, ending, word):
    good, short = compared(**ending)
    pair = Pair(open_run(good), open_run(short)).as_json(Tariff())
    assert set(pair["change"].values()) == {None} and word in " ".join(pair["cautions"])
    with pytest.raises(HpctuneError, match="status 0"):
        compare_groups(find_repeats([str(short)]), find_repeats([str(good)]))
    assert main(["report", str(good), str(short), "--json"]) == 0
    jobs = json.loads(capsys.readouterr().out)
    assert jobs["total"]["saved_j"] == pytest.approx(jobs["jobs"][0]["saved_j"])
    assert main(["report", str(good), str(short)]) == 0 and "short *" in capsys.readouterr().out


def test_statuses_that_were_not_seen_are_named_beside_the_change(compared):
    good, short = compared(turns=3, ranks_without_status=3)
    pair = Pair(open_run(good), open_run(short)).as_json(Tariff())
    groups = compare_groups(find_repeats([str(short)]), find_repeats([str(good)]))
    assert pair["change"]["energy_percent"] == pytest.approx(0)
    assert all("exit status of some ranks" in " ".join(each) for each in (pair["cautions"], groups.cautions))


def test_a_far_shorter_run_whose_statuses_were_not_seen_is_not_compared(compared):
    good, short = compared(ranks_without_status=3)
    assert set(Pair(open_run(good), open_run(short)).as_json(Tariff())["change"].values()) == {None}
    with pytest.raises(HpctuneError, match="may have failed"):
        compare_groups(find_repeats([str(short)]), find_repeats([str(good)]))
