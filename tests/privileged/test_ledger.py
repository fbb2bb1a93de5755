"""The hooks' accounting, in this process on a fake node."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.hardware import allocation
from hpctune.hardware.roots import user_dirs
from hpctune.privileged import ledger_writer, metering, run_hook
from hpctune.store import ledger, ledger_reader
from tests.support import fake_node
from tests.support.hooked import AS_NOBODY, HPCTUNE, NOBODY, forget_nobody, need_nobody, public_folder
from tests.support.slurm import wait_for

pytestmark = pytest.mark.needs("root")
DASHBOARD = Path(__file__).parents[2] / "slurm/grafana.json"
PACKAGE = "devices/virtual/powercap/intel-rapl/intel-rapl:0/energy_uj"
COLUMNS = list(ledger.LedgerLine.__struct_fields__)


class Site:
    def __init__(self, folder, monkeypatch):
        self.node, self.ledger, self.metrics = (
            fake_node.small(folder),
            folder / "ledger",
            folder / "node.prom",
        )
        self.ledger.mkdir()
        (folder / "site.toml").write_text(
            f"[site]\nledger = '{self.ledger}'\nmetrics_file = '{self.metrics}'"
        )
        self.now_s, self._monkeypatch = 1000.0, monkeypatch
        for name, value in (self.node.environ | {"HPCTUNE_SITE_CONFIG": f"{folder}/site.toml"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(metering.time, "clock_gettime", lambda clock: self.now_s)
        monkeypatch.setattr(ledger_writer, "detach", lambda work: work())
        monkeypatch.setattr(ledger_writer, "job_fields", lambda environ, fields: ["5", "2", "a\tname\x1b"])

    def hook(self, name, job=7, after_s=0, uid=NOBODY, cpus=4, account="eco"):
        self.node.advance(after_s)
        self.now_s += after_s
        slurm = {
            "JOB_ID": job,
            "JOB_UID": uid,
            "JOB_CPUS_PER_NODE": cpus,
            "CLUSTER_NAME": "c",
            "JOB_ACCOUNT": account,
        }
        for key, value in slurm.items():
            self._monkeypatch.setenv(f"SLURM_{key}", str(value))
        self._monkeypatch.setenv("SLURMD_NODENAME", "n1")
        assert run_hook(name) == 0

    def lines(self):
        table, skipped = ledger_reader.read_lines(ledger_reader.ledger_files(self.ledger), COLUMNS)
        assert skipped == 0
        return table.to_pylist()

    def claim_path(self):
        folder = list(user_dirs(self.node.roots, NOBODY))[1]
        folder.mkdir(exist_ok=True)
        os.chown(folder, NOBODY, NOBODY)
        return folder / ledger.claim_name("7", "n1")

    def claim(self, **fields):
        usual = {"program": "app", "started_unix_s": time.time(), "runtime_s": 1, "tuned_s": 1}
        with self.claim_path().open("a") as file:
            print(json.dumps(usual | {"saved_j": [100, 80, 120], "slowdown_percent": 2} | fields), file=file)
        os.chown(self.claim_path(), NOBODY, NOBODY)


@pytest.fixture
def site(monkeypatch):
    with public_folder() as folder:
        site = Site(folder, monkeypatch)
        yield site
        forget_nobody(site.node)


def test_a_bare_job_is_entered_with_the_nodes_energy_and_the_idle_time_before_it(site):
    for job in (7, 8):
        site.hook("prolog", job, after_s=10)
        site.hook("epilog", job, after_s=60)
    first, second = site.lines()
    assert (first["energy_j"], first["idle_before_j"], second["idle_before_j"]) == (6600, None, 1100)
    assert (first["name"], first["array_task"], first["account"]) == ("a\\tname\\x1b", "5_2", "eco")
    assert (first["shared"], first["claimed_program"], first["covers"]) == (False, "", "dram package")


@pytest.mark.parametrize(("ticks", "energy_j"), [(0, None), (119, 110 * 7200)])
def test_a_counter_that_wraps_unwatched_gives_no_figure(site, ticks, energy_j):
    site.hook("prolog")
    for _ in range(ticks):
        site.hook("tick", after_s=60)
    site.hook("epilog", after_s=7200 - 60 * ticks)
    assert site.lines()[0]["energy_j"] == (energy_j and pytest.approx(energy_j))


@pytest.mark.parametrize(("gpu", "cause"), [("dead", "was stuck"), ("unknown", "no meter for the GPU")])
def test_a_gpu_that_is_not_counted_leaves_the_rest_in_the_line_as_partial(site, capsys, gpu, cause):
    site.node.instinct("0000:c1:00.0", "0x740f")
    if gpu == "unknown":
        site.node.path("bus/pci/devices/0000:c1:00.0/gpu_metrics").unlink()
    site.hook("prolog")
    site.claim(saved_j=[25_000] * 3)
    site.hook("epilog", after_s=60)
    (line,) = site.lines()
    assert (line["energy_j"], line["partial"], line["covers"]) == (6600, True, "dram package")
    assert line["claimed_saved_j"] == 25_000  # the GPU may have saved that much
    assert cause in "".join(capsys.readouterr())
    assert "hpctune_power_partial 1\n" in site.metrics.read_text()


@pytest.mark.parametrize("after_s", [4, 60])
def test_a_counter_that_is_reset_is_not_taken_to_have_wrapped(site, after_s):
    site.node.advance(1800)
    site.hook("prolog")
    site.hook("tick", after_s=10)
    site.node.counters[PACKAGE][1] = 0
    site.hook("tick", after_s=after_s)
    site.hook("epilog", after_s=10)
    (line,) = site.lines()
    assert (line["energy_j"], line["partial"]) == (pytest.approx(2200), True)


def test_a_job_whose_account_is_not_utf_8_is_entered(site):
    account = os.fsdecode(b"m\xfcller")
    site.hook("prolog", account=account)
    site.hook("epilog", after_s=10, account=account)
    (line,) = site.lines()
    assert (line["account"], line["energy_j"], line["partial"]) == ("m\\xfcller", 1100, False)


def test_jobs_that_share_a_node_share_its_energy(site):
    site.hook("prolog", 7, cpus=3)
    site.hook("prolog", 8, after_s=10, cpus=1)
    site.hook("epilog", 8, after_s=40, cpus=1)
    site.hook("epilog", 7, after_s=10, cpus=3)
    assert [(line["job"], line["energy_j"], line["shared"]) for line in site.lines()] == [
        (8, 1100, True),
        (7, 5500, True),
    ]


@given(
    st.lists(
        st.tuples(st.integers(1, 64), st.floats(0, 1e4), st.none() | st.floats(0, 1e4)),
        min_size=1,
        max_size=5,
    ),
    st.floats(-1, 1e5),
)
def test_shares_always_make_up_the_whole(jobs, busy_s):
    opened = {
        str(n): metering.OpenJob(None, "", cpus, True, {n: was_s}) for n, (cpus, was_s, _) in enumerate(jobs)
    }
    steps = {str(n): {n: now_s} for n, (*_, now_s) in enumerate(jobs) if now_s is not None}
    shares = metering.shares_of(opened, steps, busy_s, "0")
    assert sum(shares.values()) == pytest.approx(1) and min(shares.values()) >= 0


def test_the_ending_job_gets_the_cpu_time_that_the_others_do_not_explain():
    jobs = {job: metering.OpenJob(None, "", 1, True, {int(job): 5.0}) for job in "12"}
    assert metering.shares_of(jobs, {"2": {2: 15.0}}, 40, "1") == {"1": 0.75, "2": 0.25}


def test_a_skipped_hook_costs_the_energy_and_not_the_line(site):
    site.hook("epilog", 6)
    site.hook("prolog", 7)
    site.hook("prolog", 8, after_s=5)
    site.hook("epilog", 8, after_s=5)
    assert [(line["job"], line["energy_j"]) for line in site.lines()] == [(6, None), (7, None), (8, 550)]


def test_claims_are_added_up_and_the_impossible_ones_dropped(site):
    site.hook("prolog")
    site.claim()
    site.claim(program="x" * 9999, runtime_s=2, slowdown_percent=5)
    for wrong in ({"started_unix_s": 5}, {"saved_j": "all"}, {"runtime_s": 1e8}, {"tuned_s": float("nan")}):
        site.claim(**wrong)
    site.hook("epilog", after_s=9)
    site.hook("prolog")
    site.claim(saved_j=[1e9, 1e9, 1e9])
    site.hook("epilog", after_s=9)
    first, second = site.lines()
    assert [first[f"claimed_{name}"] for name in ("saved_j", "saved_low_j", "slowdown_percent")] == [
        200,
        160,
        4,
    ]
    assert (len(first["claimed_program"]), second["claimed_saved_j"]) == (128, None)
    assert "hpctune_claimed_saved_joules_total 200.0\n" in site.metrics.read_text()


def test_a_line_has_the_largest_bound_of_its_runs(site):
    site.hook("prolog")
    site.claim(bound_percent=3)
    site.claim(bound_percent=8, runtime_s=2)
    site.claim(slowdown_percent=None)
    site.hook("epilog", after_s=9)
    (line,) = site.lines()
    assert (line["claimed_bound_percent"], line["claimed_runtime_s"]) == (8, 3)


def test_the_metrics_show_the_time_lost_and_the_bounds_broken(site):
    for percent in (25, 5.04, -3):
        site.hook("prolog")
        site.claim(slowdown_percent=percent, bound_percent=5, runtime_s=2)
        site.hook("epilog", after_s=9)
    found = {
        name: float(value) for name, value in re.findall(r"(?m)^hpctune_(\w+) (.+)", site.metrics.read_text())
    }
    assert (found["jobs_over_bound_total"], found["worst_slowdown_percent"]) == (1, 25)
    assert found["claimed_run_seconds_total"] == 6
    assert found["claimed_lost_seconds_total"] == pytest.approx((2 - 2 / 1.25) + (2 - 2 / 1.0504))


def test_the_dashboard_sums_savings_from_counters_that_never_fall(site):
    for saved_j in (100, -30):
        site.hook("prolog")
        site.claim(saved_j=[saved_j] * 3)
        site.hook("epilog", after_s=9)
    text = site.metrics.read_text()
    for name, joules in (("saved", 100), ("lost", 30)):
        metric = f"hpctune_claimed_{name}_joules_total"
        assert f"# TYPE {metric} counter\n{metric} {joules}.0\n" in text
        assert f"increase({metric}[" in DASHBOARD.read_text()


@pytest.mark.parametrize("kind", ["link", "hard link", "pipe", "linked folder"])
def test_root_follows_nothing_that_the_user_lays_out(site, kind):
    site.hook("prolog")
    site.claim()
    path, secret = site.claim_path(), site.claim_path().with_name("roots-own")
    path.rename(secret)
    os.chown(secret, 0, 0)
    if kind == "linked folder":
        os.chown(secret.rename(path), NOBODY, NOBODY)
        path.parent.symlink_to(moved := path.parent.rename(f"{path.parent}-moved"))
    else:
        {"link": os.symlink, "hard link": os.link, "pipe": lambda _, name: os.mkfifo(name)}[kind](
            secret, path
        )
    site.hook("epilog", after_s=1)
    if kind == "linked folder":
        path.parent.unlink()
        moved.rename(path.parent)
    assert site.lines()[0]["claimed_program"] == ""


def test_lines_wait_while_the_ledger_is_away_and_a_crash_loses_or_doubles_none(site):
    site.ledger.rmdir()
    for job in (1, 2):
        site.hook("prolog", job)
        site.hook("epilog", job, after_s=1)
    assert "hpctune_ledger_waiting_lines 2\n" in site.metrics.read_text()
    first = min(ledger_writer.waiting_dir(site.node.roots).iterdir())
    site.ledger.mkdir()
    ledger.append(
        site.ledger, msgspec.json.decode(first.read_bytes(), type=metering.OpenJob).line, is_open=False
    )
    site.hook("tick")
    (path,) = ledger_reader.ledger_files(site.ledger)
    path.write_bytes(path.read_bytes() + path.read_bytes()[:40])
    site.hook("epilog", 3)
    table, skipped = ledger_reader.read_lines([path], COLUMNS)
    assert (table["job"].to_pylist(), skipped) == ([1, 2, 3], 1)


def test_a_disk_that_hangs_holds_up_no_hook(site):
    site.hook("epilog", 1)
    (path,) = ledger_reader.ledger_files(site.ledger)
    with (allocation.hooks_dir(site.node.roots) / "ledger.lock").open() as lock:
        subprocess.run(["flock", "0"], stdin=lock, check=True)  # as a writer that hangs would hold it
        done = subprocess.run(
            [HPCTUNE, "epilog"], env=os.environ | {"SLURM_JOB_ID": "2"}, capture_output=True
        )
        assert (done.returncode, path.read_text().count("\n")) == (0, 1)
    subprocess.run([HPCTUNE, "tick"], check=True)
    wait_for(lambda: path.read_text().count("\n") == 2, "the line")
    with (allocation.hooks_dir(site.node.roots) / "metrics.lock").open() as lock:
        wait_for(lambda: "waiting_lines 0" in site.metrics.read_text(), "the writer's last step")
        subprocess.run(["flock", "0"], stdin=lock, check=True)


def test_a_user_sees_only_their_own_jobs(site):
    need_nobody()
    for job, uid in ((1, NOBODY), (2, 4321)):
        site.hook("prolog", job, uid=uid)
        site.hook("epilog", job, after_s=1, uid=uid)
    assert subprocess.run([HPCTUNE, "usage", "--publish"]).returncode == 0
    seen = json.loads(subprocess.check_output([HPCTUNE, "usage", "--json"], **AS_NOBODY))
    assert [(group["key"], group["energy_j"]) for group in seen["groups"]] == [(str(NOBODY), 110)]
    assert subprocess.run(["cat", ledger_reader.own_file(site.ledger, 4321)], **AS_NOBODY).returncode == 1


def test_the_dashboard_shows_metrics_that_exist(site):
    site.hook("prolog")
    site.hook("tick", after_s=60)
    text = site.metrics.read_text()
    wanted = set(re.findall(r"hpctune_\w+", json.dumps(json.loads(DASHBOARD.read_text())["panels"])))
    assert wanted <= set(re.findall(r"(?m)^hpctune_\w+", text))
    assert "hpctune_power_watts 110" in text and 'limit_hertz{axis="core"} 3000000000' in text


@pytest.mark.long
@pytest.mark.needs("promtool")
def test_promtool_accepts_the_metrics(site):
    site.hook("prolog")
    site.hook("tick", after_s=60)
    assert subprocess.run(["promtool", "check", "metrics"], input=site.metrics.read_bytes()).returncode == 0


def test_a_ledger_that_was_saved_by_an_editor_reads_the_same_and_nan_is_no_figure(site):
    site.hook("prolog")
    site.hook("epilog", after_s=60)
    (clean,), (path,) = site.lines(), ledger_reader.ledger_files(site.ledger)
    text = path.read_text()
    edited = "\ufeff" + text.replace("6600.000", "6600").replace("\n", "\t\r\n") + " \t\n"
    path.with_name("z.v2.tsv").write_text(edited)
    assert site.lines() == [clean, clean]
    path.write_text(text + text.replace("6600.000", "NaN"))
    table, skipped = ledger_reader.read_lines([path], COLUMNS)
    assert (table.to_pylist(), skipped) == ([clean], 1)
