import contextlib
import json
import os
import signal
import subprocess
import time

import pytest

from hpctune.cli.app import main
from hpctune.doctor import diagnose
from hpctune.doctor.bench import open_bench
from hpctune.hardware.recovery import restore
from hpctune.model.settings import Setting
from tests.support import fake_node
from tests.support.fake_kernel import FakeKernel
from tests.support.fake_node import FakeNode, tuning_process
from tests.support.hooked import HPCTUNE


@pytest.fixture
def use(monkeypatch, tmp_path):
    (tmp_path / "slurm.conf").touch()
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))

    def use(node):
        for name, value in node.environ.items():
            monkeypatch.setenv(name, value)
        return node

    return use


def findings(node, area):
    return [check for check in diagnose(node.roots).checks if check.area == area]


def test_a_bare_machine_gets_a_fix_for_each_problem(tmp_path, use, capsys):
    use(FakeNode(tmp_path))
    assert main(["doctor", "--json"]) == 0
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert {"meters", "core"} <= {check["area"] for check in checks if check["status"] == "problem"}
    assert {check["area"] for check in checks} >= {"uncore", "sampler", "hooks", "leftovers"}
    assert all(check["fix"] for check in checks if check["status"] != "ok")


def test_a_good_node_is_described_in_80_columns_and_left_as_it_was(tmp_path, use, capsys):
    before = (node := use(fake_node.haswell(tmp_path))).state()
    with node.powered():
        assert main(["doctor"]) == 0
    lines = capsys.readouterr().out.splitlines()
    text = " ".join(" ".join(lines).split())
    assert "package-0 + dram-0 + package-1 + dram-1 by RAPL (powercap)" in text
    assert "acpi-cpufreq, 24 CPUs, 1200 to 2501 MHz in 15 steps (the top stands for turbo)" in text
    assert "msr, 2 domains, 1200 to 3000 MHz" in text and "Simulated" in text
    assert all(len(line) <= 80 or "/" in line for line in lines)
    assert node.state() == before


def test_missing_rights_are_named_with_their_fix(tmp_path, use, monkeypatch):
    FakeKernel(node := use(fake_node.small(tmp_path)), monkeypatch, root=False)
    fixes = {check.area: check.fix for check in diagnose(node.roots).checks if check.status == "problem"}
    assert "lend_energy" in fixes["meters"] and "hooks" in fixes["core"] and "hooks" in fixes["uncore"]


def test_a_stuck_meter_and_a_dead_run_are_problems(tmp_path, use):
    with tuning_process(node := use(fake_node.small(tmp_path))):
        pass
    problems = {check.area: check for check in diagnose(node.roots).checks if check.status == "problem"}
    assert "package-0" in problems["meters"].summary
    assert ("6 of 10" in problems["leftovers"].summary, problems["leftovers"].fix) == (
        True,
        "hpctune restore",
    )
    assert (main(["restore"]), node.core_cap(0)) == (0, 3000000)


@pytest.mark.parametrize(
    ("lines", "status", "words"),
    [
        ("#Prolog={0}\n#Epilog={0}", "warning", "Prolog="),
        ("Prolog={0}", "problem", "Epilog="),
        ("prolog = {0}*\nEpilog={0}\nPrologFlags=Contain", "ok", ""),
    ],
)
def test_hooks_are_looked_up_in_slurm_conf(tmp_path, use, lines, status, words):
    (tmp_path / "hook").write_text("exec hpctune prolog")
    (tmp_path / "slurm.conf").write_text(lines.format(tmp_path / "hook"))
    first = findings(use(FakeNode(tmp_path)), "hooks")[0]
    assert first.status == status and words in first.fix


def test_a_probe_of_knobs_that_do_nothing_fails_and_restores(tmp_path, use):
    before = (node := use(fake_node.small(tmp_path, os.cpu_count()))).state()
    with node.powered():
        done = subprocess.run([HPCTUNE, "doctor", "--probe", "--seconds", "1", "--json"], capture_output=True)
    probe = json.loads(done.stdout)["probe"]
    assert (done.returncode, probe["passed"], node.state()) == (1, False, before)
    assert [axis["axis"] for axis in probe["axes"]] == ["core", "uncore"]
    assert sum(point["work_per_s"] for point in probe["points"]) > 0


def test_a_probe_that_is_cancelled_restores(tmp_path, use):
    before = (node := use(fake_node.small(tmp_path))).state()
    with subprocess.Popen([HPCTUNE, "doctor", "--probe", "--seconds", "8"]) as doctor:
        while node.core_cap(0) == 3000000:
            assert doctor.poll() is None
            time.sleep(0.01)
        doctor.terminate()
    assert (doctor.returncode, node.state()) == (128 + signal.SIGTERM, before)


def test_ctrl_c_does_not_cut_a_probes_restore_short(tmp_path, use, monkeypatch):
    before = (node := use(fake_node.small(tmp_path))).state()
    restore_values = restore.restore_values

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return restore_values(*arguments)

    with contextlib.suppress(KeyboardInterrupt), open_bench(node.roots) as bench:
        bench.held.apply(Setting(core=1500, uncore=1800))
        assert node.state() != before
        monkeypatch.setattr(restore, "restore_values", interrupted)
    assert node.state() == before


def test_a_probe_under_nohup_goes_on_ignoring_hang_ups(tmp_path, use):
    node = use(fake_node.small(tmp_path))
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with open_bench(node.roots):
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, handler)


def test_a_probe_with_no_knobs_still_gives_its_report(tmp_path, use, capsys):
    use(FakeNode(tmp_path))
    assert main(["doctor", "--probe", "--json"]) == 1
    assert "no frequency control" in json.loads(capsys.readouterr().out)["checks"][-1]["summary"]


@pytest.mark.parametrize(("command", "advice"), [("false", "status 1"), ("no-such-program", "cannot start")])
def test_a_sweep_of_a_broken_command_leaves_nothing(tmp_path, use, capsys, command, advice):
    before = (node := use(fake_node.small(tmp_path))).state()
    assert main(["doctor", "--sweep", str(tmp_path / "table.csv"), "--", command]) == 2
    assert advice in capsys.readouterr().err
    assert ((tmp_path / "table.csv").exists(), node.state()) == (False, before)


def test_a_sweep_runs_a_command_at_each_setting_and_overwrites_nothing(tmp_path, use, capsys):
    node = use(FakeNode(tmp_path).cpus(1).policy([0], 1000000, 1100000).rapl("0", "package-0", 100))
    script = f"head -n1 {node.roots.cpu}/cpu0/cpufreq/scaling_max_freq >>{tmp_path}/seen; sleep 0.3"
    words = ["doctor", "--sweep", str(tmp_path / "table.csv"), "--repeats", "1", "--", "sh", "-c", script]
    with node.powered():
        assert main(words) == 0
    rows = [line.split(",") for line in (tmp_path / "table.csv").read_text().splitlines()[1:]]
    assert [f"{row[2]}000" for row in rows] == (tmp_path / "seen").read_text().split()
    assert sorted(row[1:3] for row in rows) == [["sh", "1000"], ["sh", "1100"]]
    assert all(row[0].startswith("simulated-") and float(row[5]) >= 0.3 for row in rows)
    assert main(words) == 2 and "a new file" in capsys.readouterr().err


def test_hooks_are_found_in_an_included_file(tmp_path, use):
    (tmp_path / "hook").write_text("exec hpctune prolog")
    (tmp_path / "conf.d/old").mkdir(parents=True)
    (tmp_path / "conf.d/hooks").write_text(f'Prolog="{tmp_path}/hook"\nEpilog={tmp_path}/hook # ours\n')
    (tmp_path / "slurm.conf").write_text("Include conf.d/*\n")
    assert findings(use(FakeNode(tmp_path)), "hooks")[0].status == "ok"
