import pandas as pd
import pytest

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.labelled import read_labelled

SET = "trace_id,label,machine,t_s,watts\n07,cg,m,5,1\nb,NA,m,0,3\n07,cg,m,6,2\nb,NA,m,2,4\n"


def described(traces):
    return [
        (trace.trace_id, *set(trace.labels), trace.machine, *trace.time_s, *trace.watts) for trace in traces
    ]


def test_csv_and_parquet_give_the_same_traces_with_ids_and_labels_as_text(saved, tmp_path):
    text = {"trace_id": str, "label": "category"}
    pd.read_csv(saved(SET), dtype=text, keep_default_na=False).to_parquet(tmp_path / "set.parquet")
    expected = [("07", "cg", "m", 0, 1, 1, 2), ("b", "NA", "m", 0, 2, 3, 4)]

    assert described(read_labelled(saved(SET))) == expected
    assert described(read_labelled(tmp_path / "set.parquet")) == expected


def test_a_session_keeps_each_label_with_its_point_when_sorted(saved):
    [session] = read_labelled(saved("Session ID;t_s;watts;Label\ns;2;9;ep\ns;0;1;idle\ns;1;8;ep\n"))
    assert list(zip(session.labels, session.watts, strict=True)) == [("idle", 1), ("ep", 8), ("ep", 9)]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("t_s,watts\n0,1\n", "no 'label' column"),
        ("trace_id,label,t_s,watts\n", "no samples"),
        ("trace_id,label,t_s,watts\na,cg,0,1\na,,1,1\n", "line 3: '' in 'label' is empty"),
    ],
)
def test_a_set_that_cannot_be_used_says_why(saved, contents, message):
    with pytest.raises(HpctuneError, match=message):
        read_labelled(saved(contents))
