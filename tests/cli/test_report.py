import errno
import json
import os
import re
from pathlib import Path

import pytest
from rich.cells import cell_len

from hpctune.cli.app import main
from hpctune.model.outcome import Outcome, RegionMap
from hpctune.model.settings import Setting
from hpctune.store.records import Domain, PowerCapRecord, VirtualAccount
from hpctune.store.run_folder.writer import RunWriter
from tests.support.runs import COMPUTE, STARTED_UNIX_S, node_data, write_node, write_run


@pytest.fixture
def hpctune(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty directory: its output, parsed if JSON, or its error line."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(list(arguments))
        out, error = capsys.readouterr()
        if status:
            assert (status, out, error.count("\n")) == (2, "", 1)
            return error
        return json.loads(out) if "--json" in arguments else out

    return run


def test_json_keeps_the_contract(hpctune):
    write_run("r", nodes=2)
    report = hpctune("report", "r", "--json")
    assert (report["simulated"], report["runtime_s"], report["energy_j"]) == (
        False,
        30,
        pytest.approx(10_800),
    )
    assert report["saving"] == pytest.approx({"percent": 10, "low": 8, "high": 12}, abs=0.1)
    assert (report["verdict"]["action"], report["verdict"]["needs_s"]) == ("keep", None)
    assert report["bound_kept"] is True
    assert (report["overhead_percent"], report["tuned_share"], report["earlier_runs"]) == (0, 1, 0)
    expected = {"path": list(COMPUTE), "time_s": 18, "core_mhz": 2400, "uncore_mhz": 1200}
    assert expected.items() <= report["regions"][0].items()
    assert report["functions"][0] == {"name": "compute", "self_share": pytest.approx(0.54)}
    assert [domain["energy_j"] for domain in report["domains"]] == pytest.approx([8640, 2160])


def test_a_currency_that_is_not_utf_8_is_spelled_out(hpctune):
    write_run("r")
    assert hpctune("report", "r", "--json", "--currency", os.fsdecode(b"\xa3"))["currency"] == r"\udca3"


def test_with_no_meter_the_profile_is_reported_and_nothing_reads_zero(hpctune):
    write_run("r", metered=False)
    report, text = hpctune("report", "r", "--json"), hpctune("report", "r", "--price-per-kwh", "1")
    assert (report["energy_j"], report["saving"]) == (None, None)
    assert not any(key.endswith("_mhz") for key in report["regions"][0])
    assert re.search(r"Energy +not measured", text)
    assert re.search(r"compute +60.0% +region", text)
    assert not re.search(r"\d (k?J|[km]?Wh?)\b", text)


def test_the_first_screen_answers_with_the_sites_factors(hpctune):
    Path(os.environ["HPCTUNE_SITE_CONFIG"]).write_text(
        'price-per-kwh = 0.25\ncurrency = "EUR"\nco2-g-per-kwh = 400'
    )
    write_run("r", scale=10_000)
    screen = "\n".join(hpctune("report", "r").splitlines()[:24])
    assert screen.startswith("Keep hpctune on: it saved 10.0% of the energy")
    for answer in (
        "54.0 MJ = 15.0 kWh",
        "covers CPU packages and DRAM",
        "3.75 EUR and 6.00 kg CO₂",
        "Saved     10.0% (95% interval 7.9 to 12.0%)",
        "Slowdown  2.0%",
        "Tuned     100% of the job",
    ):
        assert answer in screen


def test_every_figure_and_section_of_a_simulated_run_says_so(hpctune):
    write_run("r", nodes=2, simulated=True, virtual=VirtualAccount(30, 5400, 29, 6000, 50))
    verdict, _, first_screen, *sections, _legend = hpctune("report", "r").split("\n\n")
    answers = [line for line in first_screen.splitlines() if re.match(r"\w+ .*\d", line)]
    assert (len(answers), len(sections)) == (7, 9)
    assert all("(simulated)" in line for line in answers + [text.splitlines()[0] for text in sections])
    assert "(simulated)" in verdict and "model" not in first_screen  # one saving on a screen


def test_long_and_hostile_names_stay_text_within_80_columns(hpctune):
    names = ["[bold red]x[/]:smile:", "\x1b]0;title\x07\n\u202e", "漢" * 90, "ns::f<" + "T, " * 300 + ">"]
    turn = [((*(f"f{depth}" for depth in range(2000)), name), 1.0, 100.0) for name in names]
    write_node(
        "r", names[1], turn=turn, command=names, notices=names, domains=[Domain(names[1], names[2], True)]
    )
    for text in hpctune("report", "r"), hpctune("compare", "r", "r"):
        assert names[0] in text
        assert not re.search("[\x1b\x07\u202e]", text)
        assert max(map(cell_len, text.splitlines())) <= 80


def test_an_outlier_among_many_nodes_is_named(hpctune):
    write_run("r", nodes=14, turns=1, noise_w=2)
    write_node("r", "hot", turns=1, scale=1.25)
    assert re.search(r"hot .* outlier \+25%", hpctune("report", "r"))
    assert [node["node"] for node in hpctune("report", "r", "--json")["nodes"] if node["outlier"]] == ["hot"]


def test_a_killed_job_says_what_is_missing(hpctune):
    write_run("r", finished=False, node_count=3, node_list="n[1-3]")

    text = " ".join(hpctune("report", "r", "--follow").split())
    for words in "cut short", "at least 5.40 kJ", "Only 1 of 3 nodes wrote", "n2 and n3 did not":
        assert words in text


def test_the_report_says_what_it_observed_and_started_from_and_left_out(hpctune):
    outcome = Outcome(case="big", started_from="big", earlier_runs=3)
    write_node("r", ranks=range(8), observed_ranks=[0, 5], outcome=outcome, figures={"suspended_s": 12})
    text, report = " ".join(hpctune("report", "r").split()), hpctune("report", "r", "--json")
    for words in (
        "8 ranks (2 observed)",
        'in 3 earlier runs of this input `hpctune learned` lists this input as "big"',
        "suspended for 12.0 s, which is left out",
        "within the limit of 5%",
    ):
        assert words in text
    assert (report["earlier_runs"], report["observed_rank_count"], report["suspended_s"]) == (3, 2, 12)


def test_lost_rows_are_a_gap_in_the_report_and_on_the_page(hpctune):
    record, power, timeline = node_data(rows_lost=200)
    RunWriter("r", record).flush(record, [row for row in power if not 10.05 < row[0] < 20.05], timeline)
    text = " ".join(hpctune("report", "r", "--html", "page.html").split())
    assert "lost 200 rows" in text and "no power for 10.0 s" in text and "Energy 5.40 kJ" in text
    assert "150.0, null, 200.0" in Path("page.html").read_text()


def test_no_share_is_over_the_whole(hpctune):
    write_run("r", turn=[(COMPUTE, 10.0, 200.0)], energy_j=4500.0)  # less than its region and its logs have
    assert max(map(float, re.findall(r"([\d.]+)%", hpctune("report", "r")))) == 100


def test_any_axis_is_shown_by_its_name_and_an_address_gets_a_hint(hpctune):
    path = ("main", "libgromacs.so@a2390ca9+0xc2eed0")
    outcome = Outcome([RegionMap(path, None, Setting(fabric=900))])
    write_run("r", turn=[(path, 10.0, 200.0)], outcome=outcome, grid={"fabric_mhz": (900, 1800)})
    text = " ".join(hpctune("report", "r").split())
    assert "fabric GHz" in text and "core" not in text and "libgromacs.so, install its debug package" in text
    assert hpctune("report", "r", "--json")["regions"][0]["fabric_mhz"] == 900
    assert "0.9 to 0.9" in hpctune("compare", "r", "r")


def test_runs_that_share_a_node_count_each_joule_once(hpctune):
    write_run("a")
    write_run("inside", turns=1, started_unix_s=STARTED_UNIX_S + 10)
    write_run("later", turns=1, started_unix_s=STARTED_UNIX_S + 24)  # only its last 4 s, at 150 W, are new
    write_node("elsewhere", "n2", turns=1)
    total = hpctune("report", ".", "--json")["total"]
    assert (total["energy_j"], total["shared_j"]) == pytest.approx((5400 + 600 + 1800, 1800 + 1200))
    assert "counts once" in " ".join(hpctune("report", ".").split())


def test_a_full_disk_leaves_no_file(hpctune, monkeypatch):
    def write_some(path, _contents):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    write_run("r", turns=1)
    monkeypatch.setattr(Path, "write_bytes", write_some)
    assert "free some space" in hpctune("report", "r", "--speedscope", "s.json")
    assert os.listdir() == ["r"]


def test_a_job_id_or_nothing_finds_the_folder(hpctune):
    for n, (folder, run_id) in enumerate({"hpctune-42.0": "42.0", "named": "42.1-r1", "a": "421.0"}.items()):
        write_run(folder, turns=1, run_id=run_id, started_unix_s=STARTED_UNIX_S + n)
    assert hpctune("report", "--json")["folder"] == "a"
    assert hpctune("report", "42.1", "--json")["folder"] == "named"
    assert [job["run_id"] for job in hpctune("report", "42", "--json")["jobs"]] == ["42.0", "42.1-r1"]
    assert "stands for 2 runs" in hpctune("compare", "42", "421")


def test_an_array_gives_its_tasks_and_a_task_itself(hpctune):
    for task, run_id in {"3_1": "4.0", "3_10": "5.0", "3_11": "3.0", "30_1": "30.0"}.items():
        write_run(task + "-run", turns=1, run_id=run_id, array_task=task)
    assert {job["run_id"] for job in hpctune("report", "3", "--json")["jobs"]} == {"3.0", "4.0", "5.0"}
    assert [hpctune("report", name, "--json")["run_id"] for name in ("3_1", "3_10.0")] == ["4.0", "5.0"]


def test_slurm_is_asked_where_an_array_task_ran(hpctune, tmp_path, monkeypatch):
    write_run("far/away/r", turns=1, run_id="45.0")
    (tmp_path / "sacct").write_text(f'#!/bin/sh\n[ "$5" = --jobs=42_3 ] && echo "45|{tmp_path}/far/away"\n')
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert hpctune("report", "42_3", "--json")["run_id"] == "45.0"
    assert "no run folder of job 7" in hpctune("report", "7")


def test_many_runs_total_measured_and_simulated_energy_apart(hpctune):
    for folder, options in {
        "a": {},
        "b": {"scale": 3, "started_unix_s": STARTED_UNIX_S + 30},
        "c": {"metered": False},
        "d": {"simulated": True},
    }.items():
        write_run(folder, **options)
    Path("a.html").touch()
    Path("just-started").mkdir()
    report = hpctune("report", "a", "a.html", "b", "c", "d", "./a", "just-started", "--json")
    totals = report["total"], report["simulated_total"]
    assert [(total["job_count"], round(total["energy_j"])) for total in totals] == [(3, 21_600), (1, 5400)]
    assert re.search(r"Total of 3 +90.0 s +6.00 Wh\n.*Jobs \(simulated\)", hpctune("report", "."), re.DOTALL)


def test_speedscope_gets_the_stacks_by_time_and_by_energy(hpctune):
    write_run("r")
    for _ in "written", "replaced":
        hpctune("report", "r", "--json", "--speedscope", "s.json")
    exported = json.loads(Path("s.json").read_text())
    by_time, by_energy = exported["profiles"]
    assert [exported["shared"]["frames"][n]["name"] for n in by_time["samples"][0]] == list(COMPUTE)
    assert by_time["weights"] == pytest.approx([16.2, 1.8, 10.8, 1.2])
    assert by_energy["weights"] == pytest.approx([3240, 360, 1620, 180])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "there is no folder missing"),
        ("input.txt", "is a file, not a run folder"),
        ("r/power", "holds no run"),
        ("r --price-per-kwh nan", "--price-per-kwh cannot be"),
        ("r --price-per-kwh 1e308", "--price-per-kwh cannot be"),
        ("r --speedscope /dev/full", "free some space"),
        ("r --speedscope no/such/file", "cannot write"),
        ("r --speedscope input.txt", "holds something else"),
    ],
)
def test_a_mistake_gets_one_line_and_costs_nothing(hpctune, arguments, message):
    write_run("r", turns=1)
    Path("input.txt").write_text("precious")
    assert message in hpctune("report", *arguments.split())
    assert Path("input.txt").read_text() == "precious"


def test_compare_gives_the_change_with_one_offset_for_both(hpctune):
    write_run("a", turn=[(COMPUTE, 10.0, 200.0)], power_offset_w=100)
    write_run("b", turn=[(COMPUTE, 11.0, 150.0)], power_offset_w=20)
    expected = {"runtime_percent": 10, "energy_percent": -17.5, "energy_with_offset_percent": -100 / 12}
    assert hpctune("compare", "a", "b", "--json")["change"] == pytest.approx(expected)
    assert re.search(
        r"Energy +-8.3%.*A +30.0 s +9.00 kJ.*B +33.0 s +8.25 kJ.*-17.5%",
        hpctune("compare", "a", "b"),
        re.DOTALL,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"simulated": True},
        {"domains": [Domain("platform", "", True)]},
        {"energy_partial": True},
        {"finished": False},
        {"figures": {"suspended_s": 5}},
    ],
)
def test_compare_gives_no_change_between_unlike_energies(hpctune, options):
    write_run("a", turns=1)
    write_run("b", turns=1, **options)
    comparison = hpctune("compare", "a", "b", "--json")
    assert (comparison["change"]["energy_percent"], len(comparison["cautions"])) == (None, 1)


def test_time_outside_the_regions_does_not_count_as_tuned(hpctune):
    record, _, _ = node_data()
    write_node("r", regions=record.regions[:1])
    text = " ".join(hpctune("report", "r").split())
    assert "Tuned 60% of the job's time hpctune controlled the clocks for 100%" in text


def test_steps_are_the_same_in_the_terminal_the_json_and_the_page(hpctune):
    write_run("r", nodes=2, work_totals={"step": 1200})
    report, text = hpctune("report", "r", "--json"), hpctune("report", "r", "--html", "page.html")
    assert report["work"] == {"unit": "step", "count": 1200, "joules_per_unit": pytest.approx(9)}
    assert (report["work_per_s"], report["work_is_estimated"]) == (40, False)
    assert all(
        "1,200 steps: 40.0 a second, 9.00 J each" in shown for shown in (text, Path("page.html").read_text())
    )


def test_a_capped_job_has_no_bound_and_shows_what_the_cap_cost(hpctune):
    write_node("r", power_cap=PowerCapRecord(240, 30, 30 * 230, 0.0), max_slowdown_percent=1)
    write_node("r", "n2", ranks=(1,), power_cap=PowerCapRecord(240, 10, 10 * 238, 1.0))
    report = hpctune("report", "r", "--json")
    assert report["power_cap"] == {"watts": 240, "mean_w": 232, "share_over": 0.025}
    assert (report["bound_kept"], report["verdict"]["action"]) == (None, "keep")
    for text in hpctune("report", "r", "--html", "page.html"), Path("page.html").read_text():
        for words in (
            "232.0 W per node, and over the cap of 240 W for 2.5%",
            "what the cap cost",
            "2.0% longer",
        ):
            assert words in " ".join(text.split())
    assert hpctune("usage", ".", "--json")["total"]["jobs_over_bound"] == 0


def test_jobs_with_their_own_gpus_say_so_and_do_not_share_joules(hpctune):
    for folder, run_id in ("a", "1.0"), ("b", "2.0"):
        write_run(folder, run_id=run_id, host_share=0.25, domains=[Domain(f"gpu-{folder}", "NVML", True)])
    text = " ".join(hpctune("report", "a").split())
    assert "covers the job's own GPUs, plus an estimated 1.50 kJ for its 25% share of the host" in text
    assert hpctune("report", ".", "--json")["total"]["energy_j"] == pytest.approx(10_800)


def test_a_loss_is_not_called_a_saving(hpctune):
    write_run("r", figures={"saved": -1.6})
    text = hpctune("report", "r")
    assert "Saved     nothing: it used 1.6% more energy" in text and "-1.6" not in text
