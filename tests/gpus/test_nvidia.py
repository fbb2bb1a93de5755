"""NVIDIA's real Python binding over a stand-in library, the real hooks and the root setter."""

import json
import random
import socket
import subprocess
import sys
import time

import pytest

from hpctune.hardware import allocation
from hpctune.hardware.devices import link
from hpctune.store.ledger import LedgerLine
from tests.support import fake_node
from tests.support.faults import kill_all
from tests.support.gpus import STATIC, fault_trial, gpu_node
from tests.support.hooked import AS_NOBODY, HPCTUNE, NOBODY
from tests.support.slurm import wait_for

pytestmark = pytest.mark.needs("root", "gcc")
LOCKED = 975  # the step nearest to 1000 MHz


@pytest.fixture
def node():
    with gpu_node() as node:
        yield node


def connect(node, uid=NOBODY):
    client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    client.settimeout(30)
    code = "import socket, sys; socket.socket(fileno=int(sys.argv[1])).connect(sys.argv[2])"
    path = link.socket_path(node.node.roots, allocation.node_grant(node.node.roots))
    command = [sys.executable, "-Sc", code, str(client.fileno()), path]
    subprocess.run(command, pass_fds=[client.fileno()], user=uid, cwd="/", check=True)
    return client


def test_a_users_gpus_move_together_and_the_divided_and_the_foreign_are_left_alone(node):
    node.gpus[1].is_divided = node.gpus[2].is_foreign = 1
    node.configure("gpu_locked_mhz = [210, 1305]")
    node.hook("prolog")
    assert [clock.name for clock in allocation.node_grant(node.node.roots).devices] == ["GPU-3", "GPU-0"]
    with node.start(*STATIC) as job:
        (mhz,) = {node.limits()[0], node.limits()[3]}
        assert abs(mhz - 1000) < 35 and node.limits()[1:3] == [0, 0]
        job.communicate()
    assert node.limits() == [1305, 0, 0, 1305]  # the site's own lock, and before the epilog


def test_a_job_with_no_hpctune_in_it_costs_no_call_and_nothing_is_started_unless_the_site_asks(node):
    node.hook("prolog")
    wait_for(node.setter, "the setter")
    node.hook("epilog")
    assert ([gpu.writes for gpu in node.gpus], node.setter()) == ([0] * 4, [])
    (node.folder / "site.toml").write_text("[site]\nlend_energy = true")
    node.hook("prolog")
    with node.start(*STATIC) as job:
        assert (node.limits(), node.setter(), node.node.core_cap(0)) == ([0] * 4, [], 2000000)
        assert "set_gpu_clocks" in job.communicate()[1]


@pytest.mark.parametrize("environ", [{"SLURM_GPU_FREQ": "900"}, {"SLURMD_TRES_FREQ": "gpu:900"}, {}])
def test_a_step_whose_gpu_frequency_slurm_sets_is_left_alone(node, environ):
    """Where no variable tells, the application clocks do."""
    node.hook("prolog")
    for gpu in () if environ else node.gpus:
        gpu.application_mhz = 900
    with node.start(*STATIC, environ=environ) as job:
        assert (node.limits(), node.node.core_cap(0)) == ([0] * 4, 2000000)
        job.communicate()
    node.hook("epilog")
    assert [gpu.writes for gpu in node.gpus] == [0] * 4


def keep_ledger(node):
    (folder := node.folder / "ledger").mkdir()
    node.configure(f"ledger = '{folder}'\nmetrics_file = '{node.folder}/node.prom'")


def ledger_line(node):
    """Waits until the writer has done all of its work."""
    metrics = node.folder / "node.prom"
    (path,) = wait_for(lambda: list(node.folder.glob("ledger/*/*.tsv")), "the ledger")
    wait_for(lambda: path.read_text() and "waiting_lines 0" in metrics.read_text(), "the writer")
    return dict(zip(LedgerLine.__struct_fields__, path.read_text().split("\t"), strict=False))


def test_the_writer_reports_the_gpus_clocks_after_its_hook_has_used_nvml(node):
    keep_ledger(node)
    node.hook("prolog")
    node.hook("epilog")
    line = ledger_line(node)
    assert (line["covers"], line["partial"]) == ("dram gpu package", "0")
    assert 'hpctune_clock_hertz{axis="gpu"} 1410000000' in (node.folder / "node.prom").read_text()


@pytest.mark.parametrize("fault", ["is_not_persistent", pytest.param("starts_late", marks=pytest.mark.long)])
def test_with_persistence_mode_off_the_cause_is_named_and_the_rest_is_counted(node, fault):
    keep_ledger(node)
    for gpu in node.gpus:
        setattr(gpu, fault, 1)
    assert ("persistence mode" in node.hook("prolog")) == (fault == "starts_late")
    found = subprocess.run([HPCTUNE, "doctor", "--json"], env=node.environ, capture_output=True).stdout
    assert any("persistence mode" in check["fix"] for check in json.loads(found)["checks"])
    assert "persistence mode" in node.hook("epilog")
    node.gpus[0].starts_late = 0
    line = ledger_line(node)
    assert (line["covers"], line["partial"]) == ("dram package", "1") and float(line["energy_j"]) > 0


def test_with_no_hooks_root_moves_them_itself_and_its_journal_undoes_a_kill(node):
    with node.start(*STATIC, as_user=False) as job:
        assert node.limits() == [LOCKED] * 4
        kill_all(node.node)
        job.communicate()
    assert subprocess.run([HPCTUNE, "restore"], env=node.environ).returncode == 0
    assert node.limits() == [0] * 4


@pytest.mark.parametrize("fault", ["kill the setter", "kill the job", "lose a GPU"])
def test_a_fault_breaks_no_job_and_leaves_no_lock(node, fault):
    assert fault_trial(node, 0, fault) == (fault, [])


@pytest.mark.long
@pytest.mark.parametrize("fault", ["hang NVML", "stop the setter"])
@pytest.mark.parametrize("seed", [0, 4])
def test_a_driver_or_setter_that_hangs_breaks_no_job_and_leaves_no_lock(node, fault, seed):
    assert fault_trial(node, seed, fault) == (fault, [])


def test_the_setter_serves_one_client_of_the_jobs_user_and_resets_when_it_hangs_up(node):
    node.configure("min_gpu_mhz = 1000")
    node.hook("prolog")
    with connect(node, uid=0) as stranger:
        assert stranger.recv(2) == b""
    with connect(node) as client, connect(node) as second:
        assert (client.recv(2), second.recv(2)) == (bytes((link.WELCOME, 0)), b"")
        client.send(bytes((0, 0)))
        wait_for(lambda: node.limits()[3] == 1005, "the lowest step that the site allows")
    wait_for(lambda: node.limits() == [0] * 4, "the reset")


def test_no_bytes_make_the_setter_do_more_than_it_offers(node):
    node.hook("prolog")
    offered, luck = {0, *allocation.node_grant(node.node.roots).devices[0].steps_mhz}, random.Random(1)
    for round_ in range(60):
        with connect(node) as client, pytest.raises(OSError):
            while client.recv(2):
                for _ in range(3 * (round_ < 4)):
                    client.send(bytes((luck.randrange(4), luck.randrange(11))))
                client.send(luck.randbytes(luck.choice((0, 1, 2, 2, 3, 5000))) or b"\xff\xff")
                assert set(node.limits()) <= offered
                client.send(link.SETTLE)
            raise ConnectionResetError
    wait_for(lambda: node.limits() == [0] * 4, "the reset")
    with connect(node) as client:
        assert client.recv(2) == bytes((link.WELCOME, 0))
        for _ in range(200):
            client.send(bytes((0, luck.randrange(10))))
        client.send(link.SETTLE)
        assert client.recv(2) == bytes((link.SETTLED, 0))
    assert node.gpus[3].writes < 100


THROTTLE_WATCH = """
import sys, time
from hpctune.agent.power_log import PowerLog
from hpctune.hardware import meters, roots
notices = []
log = PowerLog(meters.open_meters(roots.Roots.from_environ(), notices.append), None, time.monotonic())
for line in sys.stdin:
    log.sample(time.monotonic())
    reading, _ = log.take_readings(time.monotonic())[-1]
    print(reading.throttled_until_s or 0, sum("throttled" in n.line for n in notices), flush=True)
"""


def test_heat_and_the_power_brake_are_a_throttle_but_the_power_limit_is_not(node):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", THROTTLE_WATCH], env=node.environ, **pipes) as watch:

        def look():
            print(file=watch.stdin, flush=True)
            return tuple(map(float, watch.stdout.readline().split()))

        node.gpus[0].throttle_reasons = 0x1 | 0x4
        look()
        time.sleep(0.3)
        assert look() == (0, 0)
        for reason in (0x8, 0x20, 0x40, 0x80):
            node.gpus[2].throttle_reasons, since_s = 0x4 | reason, time.monotonic()
            wait_for(lambda since_s=since_s: look()[0] > since_s + 0.3, "the throttle")
        assert look()[1] == 1


def test_without_the_sites_consent_root_leaves_the_gpus_alone_and_the_doctor_says_so(node):
    """A lock of the site's own cannot be read, so any write would end by removing it."""
    (node.folder / "site.toml").write_text("")
    take = "from hpctune.doctor.bench import *\n"
    take += "with open_bench(Roots.from_environ()) as b: print(*b.held.knobs)"
    assert (
        subprocess.check_output([sys.executable, "-c", take], env=node.environ, text=True) == "core uncore\n"
    )
    node.hook("prolog")
    with node.start(*STATIC, as_user=False) as job:
        job.communicate()
    assert [gpu.writes for gpu in node.gpus] == [0] * 4
    command, environ = [HPCTUNE, "doctor", "--json"], node.environ | node.job
    checks = json.loads(subprocess.check_output(command, env=environ, **AS_NOBODY))["checks"]
    assert {("gpu", "warning"), ("meters", "problem")} <= {(each["area"], each["status"]) for each in checks}


@pytest.mark.parametrize("consents", [False, True])
def test_root_needs_that_consent_on_a_node_with_no_hooks_too(node, consents):
    if not consents:
        (node.folder / "site.toml").write_text("")
    with node.start(*STATIC, as_user=False, job={"USER": "root"}) as job:
        said = job.communicate()[1]

    assert [gpu.writes > 0 for gpu in node.gpus] == [consents] * 4
    assert ("set_gpu_clocks" in said) != consents


def test_the_doctor_lists_and_probes_them(node):
    node.hook("prolog")
    for folder in ("cpufreq", "intel_uncore_frequency"):
        (node.node.roots.cpu / folder).rename(node.node.roots.cpu / f"no-{folder}")
    command = [HPCTUNE, "doctor", "--probe", "--json"]
    found = json.loads(
        subprocess.run(command, env=node.environ | node.job, capture_output=True, **AS_NOBODY).stdout
    )
    assert (found["probe"]["passed"], found["probe"]["gpu"]["delivered_mhz"]) == (True, [1410, 705])
    assert (len(found["grid"]["gpu_mhz"]), node.limits()) == (11, [0] * 4)


def test_a_node_with_no_gpu_imports_nothing_for_one(tmp_path):
    code = (
        "import sys; from hpctune.hardware import meters, roots; here = roots.Roots.from_environ(); "
        "from hpctune.hardware.session.acquisition import take_knobs; "
        "meters.open_meters(here, print); take_knobs(here, None, print).restore(); print(*sys.modules)"
    )
    loaded = subprocess.check_output(
        [sys.executable, "-c", code], env=fake_node.small(tmp_path).environ, text=True
    )
    assert "hpctune.hardware.session.held_knobs" in loaded
    assert not [
        name for name in loaded.split() if name.endswith(("pynvml", "devices", "device", "amdgpu", "xe"))
    ]
