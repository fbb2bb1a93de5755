"""A job's own GPUs on a node that it shares. NVML's index N is the stand-in's GPU-(3-N)."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.control.node import NodeControl
from hpctune.hardware import allocation
from hpctune.hardware.devices import link
from hpctune.model import events
from hpctune.model.account import job_saving
from hpctune.model.settings import Axis, Grid
from hpctune.policies.policy import Policy
from hpctune.privileged import metering
from hpctune.privileged.counters import CountedSpan
from hpctune.store import ledger_reader
from tests.support.gpus import STATIC, build_program, gpu_node
from tests.support.hooked import AS_NOBODY, HPCTUNE, NOBODY, hooked_cluster, need_nobody
from tests.support.jobs import records
from tests.support.slurm import TOOLS, wait_for

pytestmark = pytest.mark.needs("root", "gcc")
A, B = 70000001, 70000002
LOCKED = 975


@pytest.fixture
def node():
    with gpu_node() as node:
        node.share()
        node.queue({A: "gpu", B: "gpu"})
        yield node


def hook(node, name, job_id, numbers, **variables):
    return node.hook(name, node.shared_job(job_id, numbers) | variables)


def test_two_jobs_of_one_user_each_tune_and_meter_their_own_gpus_and_no_joule_counts_twice(node):
    (ledger := node.folder / "ledger").mkdir()
    node.share(f"host_watts = 400\nledger = '{ledger}'")
    before, jobs = node.node.state(), {A: [0], B: [1, 3]}
    hook(node, "prolog", A, jobs[A])
    first_mj = [gpu.millijoules for gpu in node.gpus]
    hook(node, "prolog", B, jobs[B])
    second = ("--policy", "static", "--gpu-mhz", "770", "--out", "b")
    with (
        node.start(*STATIC, "--out", "a", job=node.shared_job(A, jobs[A])) as a,
        node.start(*second, job=node.shared_job(B, jobs[B])) as b,
    ):
        assert (node.limits(), node.node.state()) == ([765, 0, 765, LOCKED], before)
        time.sleep(0.5)
        assert "only the clocks of its own GPUs" in a.communicate()[1]
        assert node.limits() == [765, 0, 765, 0]
        b.communicate()
    hook(node, "epilog", B, jobs[B])
    hook(node, "epilog", A, jobs[A])
    assert (node.limits(), node.setter(), node.by_index(2).writes) == ([0] * 4, [], 0)
    (first,), (second,) = records(node.folder / "work/a"), records(node.folder / "work/b")
    assert [domain.name for domain in first.domains + second.domains] == ["gpu-0", "gpu-1", "gpu-3"]
    assert (first.host_share, first.power_offset_w, second.power_offset_w) == (0.25, 100, 200)
    assert first.energy_j > 0 and not first.energy_partial

    def lines():
        table, _ = ledger_reader.read_lines(ledger_reader.ledger_files(ledger), ["job", "energy_j"])
        return table.to_pylist() if table.num_rows == 2 else None

    booked_j = sum(line["energy_j"] for line in wait_for(lines, "the ledger"))
    assert booked_j == pytest.approx(metering.read_tally(node.node.roots).energy_j, abs=0.01)
    assert booked_j > sum(gpu.millijoules - mj for gpu, mj in zip(node.gpus, first_mj, strict=True)) / 1100


@given(st.lists(st.floats(0, 1e6), min_size=4, max_size=4), st.floats(0, 5e6), st.floats(0, 1))
def test_a_job_is_booked_its_own_gpus_and_the_parts_add_up(gpus_j, total_j, share):
    jobs = {name: metering.open_job({}, 0.0) for name in "ab"}
    jobs["a"].gpus, jobs["b"].gpus = ["0"], ["1", "2"]
    span = CountedSpan(1.0, {}, total_j, set(), [], dict(zip("0123", gpus_j, strict=True)))
    parts = metering.split_energy(jobs, {"a": share, "b": 1 - share}, span)
    assert sum(parts.values()) == pytest.approx(total_j, abs=1e-6) and min(parts.values()) >= 0
    if total_j >= sum(gpus_j[:3]):
        assert parts["a"] == pytest.approx(gpus_j[0] + share * (total_j - sum(gpus_j[:3])), abs=1e-6)


def test_a_step_with_some_of_the_jobs_gpus_has_only_those_and_their_share_of_the_cap(node, monkeypatch):
    node.share("power_cap = 2000")
    hook(node, "prolog", A, [1, 2])
    step = node.shared_job(A, [1, 2]) | {"SLURM_STEP_GPUS": "2"}
    with node.start(*STATIC, job=step) as job:
        assert node.limits() == [0, LOCKED, 0, 0]
        job.communicate()
    monkeypatch.setattr("os.environ", node.environ | step)
    assert allocation.job_site(node.node.roots).power_cap == 500


def test_a_job_is_granted_nothing_where_its_gpus_may_be_shared_or_mistaken(node):
    def refusal(**variables):
        hook(node, "prolog", A, [1], **variables)
        assert (allocation.all_grants(node.node.roots), node.setter()) == ([], [])
        return allocation.prolog_verdict(node.node.roots, str(A))

    assert "share of a GPU" in refusal(CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="20")
    node.queue({A: "shard"})
    assert "share of a GPU" in refusal()
    node.queue({})
    assert "did not say" in refusal()
    node.queue({A: "gpu"})
    (node.folder / "gres").write_text("gpu:a100:3(S:0,1)\n")
    assert "Slurm lists 3 GPUs here and NVML 4" in refusal()
    (node.folder / "gres").write_text("gpu:a100:3(S:0,1),gpu:v100:1\n")
    node.gpus[0].is_divided = 1
    assert "MIG" in refusal()
    node.gpus[0].is_divided, node.gpus[0].minor_shift, node.gpus[1].minor_shift = 0, -1, 1
    (node.folder / "gres.conf").write_text("AutoDetect=nvml\nNodeName=n[1-2] AutoDetect=off\n")
    assert "AutoDetect=nvml" in refusal()
    found = subprocess.run([HPCTUNE, "doctor", "--json"], env=node.environ, capture_output=True).stdout
    assert any("AutoDetect=nvml" in check["fix"] for check in json.loads(found)["checks"])
    (node.folder / "gres.conf").write_text("AutoDetect=nvml\nNodeName=m1 AutoDetect=off\n")
    node.configure("")
    assert "gpus_on_shared_nodes" in refusal()
    node.share()
    assert "GPU 1 (GPU-2)" in hook(node, "prolog", A, [1])


def test_a_setter_turns_away_another_job_of_the_same_user(node):
    hook(node, "prolog", A, [0])
    (grant,) = allocation.gpu_grants(node.node.roots)
    call = (
        f"import os, socket; os.setuid({NOBODY}); s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); "
        f"s.connect('{link.socket_path(node.node.roots, grant)}'); print(len(s.recv(2)))"
    )
    for job_id, answer in ((B, "0\n"), (A, "2\n")):
        step = f": '[{job_id}.0]'; printf slurmstepd >/proc/$$/comm; \"$@\"; :"
        assert (
            subprocess.check_output(["sh", "-c", step, "-", sys.executable, "-Sc", call], text=True) == answer
        )


@pytest.mark.long
def test_the_default_policy_tunes_a_jobs_own_gpu_and_measures_the_saving(node):
    """The stand-in's power falls with its clock, and the program's steps take the same time at any."""
    hook(node, "prolog", A, [2])
    command = [HPCTUNE, "run", "--out", "a", "--", build_program(node.folder)[0], "600", "steps"]
    options = AS_NOBODY | {"cwd": node.folder / "work", "env": node.environ | node.shared_job(A, [2])}
    subprocess.run(command, check=True, **options)
    (record,) = records(node.folder / "work/a")
    assert record.grid["gpu_mhz"] and not record.grid.get("core_mhz") and record.account.tuned_s > 20
    assert [gpu.writes > 2 for gpu in node.gpus] == [False, True, False, False]
    assert job_saving([(record.account, record.power_offset_w)]).saved_j is not None


def test_a_window_that_met_a_throttle_is_not_shown_to_the_policy():
    seen = []
    core = NodeControl(Grid((Axis("gpu", (900, 1400), "device"),)), {"gpu": [frozenset()]}, 0.0)

    class Listener(Policy):
        is_ready, needs_meter = True, False

        def observe(self, measurement):
            seen.append(measurement.window.start_s)

    core.use(Listener())
    core.handle(events.RankSeen(0, frozenset({0}), 0), 0.0)
    for second in range(6):
        core.commands(second)
        core.handle(events.MeterRead(100.0 * second, 0.0, 3.2 if second >= 2 else None), second + 1)
        core.handle(events.Window(0, ("loop",), "step", second, second + 1, 10), second + 1)
    assert seen == [0, 1, 4, 5]


def sequences(first, count):
    command = [sys.executable, "-m", "tests.support.shared_gpus", str(first), str(count)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


ALL_SEEDS = [pytest.param(first, 10, marks=pytest.mark.long) for first in range(0, 200, 10)]


@pytest.mark.parametrize(("first", "count"), [(0, 2), *ALL_SEEDS])
def test_no_job_moves_anothers_gpu_and_no_clock_stays_locked(first, count):
    need_nobody()
    happened, harms = sequences(first, count)
    assert harms == {}
    assert happened["run"] >= count


@pytest.mark.long
@pytest.mark.needs(*TOOLS)
def test_real_slurm_gives_each_job_its_gpus_and_a_shard_nothing(node):
    """Only the first node is used. Slurm wants device files, for which links to /dev/null do."""
    for number in range(4):
        (node.folder / f"nvidia{number}").symlink_to("/dev/null")
    gres = f"Name=gpu File={node.folder}/nvidia[0-3]\nName=shard Count=8\n"
    options = {"node_extra": "CPUs=8 Gres=gpu:4,shard:8", "files": {"gres.conf": gres}}
    libraries = {"LD_LIBRARY_PATH": node.folder}
    with hooked_cluster({"GresTypes": "gpu,shard"}, cpus=8, variables=libraries, **options) as cluster:
        for number in range(4):
            (cluster.nodes["n1"].roots.dev / f"nvidia{number}").touch()
        cluster.before = cluster.states()
        cluster.configure("[site.partition.test]\nset_gpu_clocks = true\ngpus_on_shared_nodes = true")
        jobs = []
        for gres, mhz in (("gpu:1", 1000), ("gpu:2", 770), ("shard:1", 900)):
            line = [HPCTUNE, "run", "--policy=static", f"--gpu-mhz={mhz}", "--", "sh", "-c", "echo up; cat"]
            jobs.append(cluster.start("srun", "-w", "n1", f"--gres={gres}", *line))
            assert jobs[-1].stdout.readline() == "up\n"
        assert (node.limits(), cluster.states()) == ([0, 765, 765, LOCKED], cluster.before)
        cluster.slurm.run("scancel", "--signal=KILL", "2")
        wait_for(lambda: node.limits() == [0, 0, 0, LOCKED], "the killed job's GPUs")
        errors = [job.communicate()[1] for job in jobs]
        assert [jobs[0].returncode, jobs[2].returncode] == [0, 0] and "share of a GPU" in errors[2]
        cluster.assert_as_before()
        assert (node.limits(), allocation.all_grants(cluster.nodes["n1"].roots)) == ([0] * 4, [])
