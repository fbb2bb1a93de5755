import subprocess
import sys

from hpctune.model.account import Entry, NodeAccount
from hpctune.store.records import VirtualAccount
from hpctune.views.summary import summary_lines
from tests.support.runs import node_data


def lines(**options):
    return summary_lines([node_data(turns=1, **options)[0]], "my run")


def test_the_verdict_comes_first_and_every_simulated_figure_is_marked():
    assert lines(simulated=True) == [
        "simulated: Keep hpctune on: it saved 10.0% of the energy (95% interval 7.9 to 12.0%), "
        "and the job took 2.0% longer.",
        "simulated: 1.80 kJ (500 mWh) in 10.0 s, for CPU packages and DRAM on 1 node",
        "details: hpctune report 'my run'",
    ]


def test_an_undecided_run_says_how_much_longer():
    assert lines(figures={"saved": 2, "margin": 4})[0].endswith("; a run about 40 s longer may decide.")


def test_the_lines_of_a_large_job_say_which_nodes_they_speak_for():
    verdict, energy, _ = lines(rank_count=64, node_list="n[1-64]")
    assert verdict.startswith("Judged by 1 of 64 nodes. Keep hpctune on: it saved 10.0%")
    assert energy.endswith("on 1 of 64 nodes; not counted here: n2, n3, n4, n5 and 59 more")


def test_with_no_meter_nothing_reads_zero():
    assert lines(metered=False, policy="guarded")[:2] == [
        "Not tuned: no energy meter could be read.",
        "10.0 s, energy not measured",
    ]


def test_the_virtual_nodes_figures_count_unmetered_power_and_stand_only_for_a_missing_saving():
    own = VirtualAccount(time_s=11, energy_j=700, untuned_time_s=10, untuned_energy_j=1000, unmetered_w=100)
    held = NodeAccount([Entry(None, 10, 1800)], tuned_s=10)
    line = (
        "simulated: by the virtual node's own model, the run saved 10.0% of the energy and took 10.0% longer"
    )
    assert line in lines(simulated=True, virtual=own, account=held)
    assert line not in lines(simulated=True, virtual=own, account=held, regions=[])
    assert line not in lines(simulated=True, virtual=own)


def test_the_summary_imports_nothing_heavy():
    script = "import sys, hpctune.views.summary, hpctune.store.run_folder.reader; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"rich", "numpy", "pyarrow", "pandas", "typer"} & set(loaded)
