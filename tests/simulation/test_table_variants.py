"""Surface tables as spreadsheets and people leave them."""

import pytest

from hpctune.simulation.tables import read_workloads

HEADER = "note,workload,core_mhz,uncore_mhz,time_s,energy_j\n"
ROWS = (
    "ok,{0},2400,3000,10,2200\nok,{0},2400,2000,11,2100\nok,{0},1600,3000,12,1800\nok,{0},1600,2000,13,1700\n"
)
CLEAN = HEADER + ROWS.format("stream")


def read(tmp_path, text):
    (tmp_path / "table.csv").write_text(text)
    workloads = read_workloads(tmp_path / "table.csv")
    return [
        (each.name, each.default_s, [axis.steps_mhz for axis in each.surface.grid.axes]) for each in workloads
    ]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("ok", "first\ttry", 1),
        CLEAN.replace("ok", "first; try", 1),
        CLEAN.replace("2400,3000,10,2200", "2400 MHz,3000,10 s,2200 J"),
        CLEAN + ",Average,2000,2500,11.5,1950\n",
        CLEAN + ",stream Total,8000,10000,46,7800\n,Grand Total,8000,10000,46,7800\n",
        CLEAN + "Summe,,8000,10000,46,7800\n",
        CLEAN + ",Mittelwert,2000,2500,11.5,1950\n",
        CLEAN + ",,Total,,46,7800\n",
        CLEAN + ",Min,1600,2000,10,1700\n,Max,2400,3000,13,2200\n",
        HEADER + ",Median,2000,2500,11.5,1950\n" + ROWS.format("stream"),
    ],
    ids=lambda text: text.replace(HEADER, "").replace(ROWS.format("stream"), "")[:20],
)
def test_notes_and_summary_rows_change_nothing(tmp_path, text):
    assert read(tmp_path, text) == read(tmp_path, CLEAN)


def test_a_workload_may_be_called_sum(tmp_path):
    names = [name for name, *_ in read(tmp_path, CLEAN + ROWS.format("sum") + ROWS.format("max pool"))]
    assert names == ["stream", "sum", "max pool"]
