"""The job cannot tell that it is wrapped: each case is compared with a bare run."""

import os
import pty
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hpctune.rank.start import is_gpu_frequency_flag
from tests.support.jobs import descendants, records, run, wrap
from tests.support.slurm import wait_for

COUNT_SIGNALS = """
import signal, sys
number = signal.SIGRTMIN  # it queues, so none merges with another
signal.pthread_sigmask(signal.SIG_BLOCK, {number, signal.SIGUSR1})
print("ready", flush=True)
count = 0
while signal.sigtimedwait({number}, 20 if count < 5 else 1):
    count += 1
print(count)
"""


def test_arguments_are_passed_as_they_are(tmp_path):
    result = run(*wrap(tmp_path), "printf", "[%s]", "a b", "", "--help", "--", "*", "$HOME")
    assert result.stdout == "[a b][][--help][--][*][$HOME]"


def test_bytes_that_are_no_text_survive_in_arguments_and_paths(tmp_path):
    folder = tmp_path / os.fsdecode(b"r\xff")
    result = subprocess.run([*wrap(folder), "printf", "%s", b"\xfe\xff"], capture_output=True)
    assert result.stdout == b"\xfe\xff"
    assert records(folder)[0].finished


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 3", 3), ("true", 0), ("kill -SEGV $$", -signal.SIGSEGV), ("kill -KILL $$", -signal.SIGKILL)],
)
def test_the_exit_status_is_the_jobs(tmp_path, script, status):
    assert run(*wrap(tmp_path), "sh", "-c", script).returncode == status
    assert (records(tmp_path)[0].exit_status or 0) == (status if status >= 0 else 128 - status)


def test_a_missing_program_gives_127_and_one_line(tmp_path):
    result = run("hpctune", "run", "--", "./no-such-program", cwd=tmp_path)
    assert result.returncode == 127
    assert result.stderr.splitlines() == [
        "hpctune: cannot run ./no-such-program: No such file or directory. Check its path and permissions."
    ]
    assert not list(tmp_path.iterdir())


def test_input_and_inherited_descriptors_are_the_jobs(tmp_path):
    script = "echo hi | PMI_FD=7 hpctune run --out r -- sh -c 'cat; echo ok >&7; ls /proc/$$/fd' 7>out"
    assert run("sh", "-c", script, cwd=tmp_path).stdout.split() == ["hi", "0", "1", "2", "7"]
    assert (tmp_path / "out").read_text() == "ok\n"


def test_closed_standard_descriptors_stay_closed(tmp_path):
    job = "exec 7>out; [ -e /proc/$$/fd/0 -o -e /proc/$$/fd/2 ] || echo closed >&7"
    script = f"hpctune run --out r -- sh -c '{job}' <&- 2>&-"
    assert run("sh", "-c", script, cwd=tmp_path).returncode == 0
    assert (tmp_path / "out").read_text() == "closed\n"


def test_a_reader_sees_the_end_of_output_when_the_job_closes_it(tmp_path):
    command = [*wrap(tmp_path), "sh", "-c", "exec >&-; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.read() == b""
        assert job.poll() is None


def test_the_environment_is_the_same_to_the_byte(tmp_path):
    hostile = tmp_path / "hostile"
    hostile.mkdir()
    for module in "os", "signal", "msgspec", "sitecustomize":
        (hostile / f"{module}.py").write_text("raise SystemExit(9)")
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG", "PWD"))
    }
    environment |= {"PYTHONHOME": "/nowhere", "PYTHONPATH": str(hostile), "BASH_FUNC_module%%": "() { :\n}"}
    environment |= {"a.b": "é\udcff", "hpctune_key": "mine", "BIG1": "x" * 120_000, "BIG2": "y" * 120_000}
    bare, wrapped = (
        subprocess.run(
            [*prefix, "cat", "/proc/self/environ"], env=environment, capture_output=True, cwd=hostile
        )
        for prefix in ([], wrap(tmp_path / "r"))
    )
    assert wrapped.stdout == bare.stdout
    assert records(tmp_path / "r")[0].finished


@pytest.mark.parametrize("odd", [False, True])
def test_signal_state_affinity_and_limits_are_the_same(tmp_path, odd):
    def prepare():
        if odd:
            for number in signal.SIGPIPE, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
                signal.signal(number, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2, signal.SIGRTMIN + 2})
            os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
            os.umask(0o027)

    probe = [
        "grep",
        "-hE",
        "^(Sig(Blk|Ign|Pnd)|Cpus_allowed|Umask|TracerPid|Max )",
        "/proc/self/status",
        "/proc/self/limits",
    ]
    bare, wrapped = (run(*prefix, *probe, preexec_fn=prepare) for prefix in ([], wrap(tmp_path)))
    assert "SigIgn" in bare.stdout
    assert wrapped.stdout == bare.stdout


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once_whether_sent_to_the_wrapper_or_its_group(tmp_path, send):
    command = [*wrap(tmp_path), sys.executable, "-c", COUNT_SIGNALS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as job:
        assert job.stdout.readline() == "ready\n"
        send(job.pid, signal.SIGUSR1)  # would end a plain Python wrapper
        for _ in range(5):
            send(job.pid, signal.SIGRTMIN)
        assert job.stdout.read() == "5\n"
    assert job.returncode == 0


def test_a_job_that_inherits_over_1024_descriptors_gets_its_signal_and_runs_once(tmp_path):
    def inherit_many():
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        for descriptor in range(3, 1100):
            os.dup2(0, descriptor)

    command = [*wrap(tmp_path), "sh", "-c", "echo started; exec sleep 5"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **streams, close_fds=False, preexec_fn=inherit_many) as job:
        assert job.stdout.readline() == b"started\n"
        job.terminate()
        assert job.stdout.read() == b""
    assert job.returncode == -signal.SIGTERM


def test_ctrl_z_fg_and_ctrl_c_work_in_a_shell(tmp_path):
    shell, terminal = pty.fork()
    if shell == 0:
        os.execvp("sh", ["sh", "-i"])

    def state():
        return Path(f"/proc/{job}/stat").read_text().rpartition(")")[2].split()[0]

    def type_and_expect(keys, expected):
        os.write(terminal, keys)
        seen = b""
        while expected not in seen:
            seen += os.read(terminal, 999)

    try:
        type_and_expect(
            f"hpctune run --out {tmp_path} -- sh -c 'echo $((6*7))up; exec sleep 99'\n".encode(), b"42up"
        )
        job = wait_for(lambda: descendants(shell).get("sleep"), "the job")
        type_and_expect(b"\x1a", b"Stopped")
        assert state() == "T"
        os.write(terminal, b"fg\n")
        wait_for(lambda: state() == "S", "the job to go on")
        type_and_expect(b"\x03", b"details")
        type_and_expect(b"echo status=$?\n", b"status=130")
    finally:
        os.close(terminal)
        os.waitpid(shell, 0)


@pytest.mark.parametrize("fault", ["config", "variable", "folder", "model"])
def test_a_fault_in_hpctune_costs_only_the_tuning(tmp_path, monkeypatch, fault):
    folder, flags = tmp_path / "r", []
    if fault == "config":
        Path(os.environ["HPCTUNE_SITE_CONFIG"]).write_text("this is not TOML")
    elif fault == "variable":
        monkeypatch.setenv("HPCTUNE_MAX_SLOWDOWN", "lots")
    elif fault == "folder":
        folder.write_text("a file")
    else:
        flags = ["--virtual-node", "--policy", "static", "--tuning-model", tmp_path / "missing.json"]
    result = run(*wrap(folder, *flags), "sh", "-c", f"sleep {2 if flags else 0}; echo done; exit 4")
    assert (result.stdout, result.returncode) == ("done\n", 4)
    cause = {
        "config": "site.toml",
        "variable": "HPCTUNE_MAX_SLOWDOWN",
        "folder": "cannot write",
        "model": "missing.json",
    }
    assert cause[fault] in result.stderr
    assert "Traceback" not in result.stderr


def test_a_mistyped_flag_stops_before_the_job_starts(tmp_path):
    result = run("hpctune", "run", "--max-slowdwn", "5", "--", "touch", "ran", cwd=tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert not list(tmp_path.iterdir())


def test_only_sruns_own_flag_leaves_the_gpus_to_slurm():
    words = ["--gpu-freq", "--gpu-freq=high", "--gpu-fr=900", "--gpu-fraction=0.5", "--gpu-fft", "--gpu"]
    assert list(filter(is_gpu_frequency_flag, words)) == words[:3]


def test_the_rank_path_loads_no_heavy_library():
    modules = "rank.start, hpctune.rank.wrapper, hpctune.rank.watcher_start, hpctune.rank.watcher"
    script = f"import sys, hpctune.{modules}, hpctune.rank.agent_link; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", script).stdout.split())
    assert "hpctune.regions.tracker" in loaded
    assert not loaded & {"numpy", "pyarrow", "rich", "typer", "sklearn", "zmq"}


@pytest.mark.needs("gcc")
@pytest.mark.parametrize("library", ["banner.so", "libz.so.1", "libffi.so.8", "libstdc++.so.6"])
def test_the_jobs_own_libraries_reach_the_job_alone(tmp_path, monkeypatch, library):
    source = '#include <unistd.h>\n__attribute__((constructor)) void say(void) { write(1, "banner\\n", 7); }'
    run("gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / library, input=source, check=True)
    variable = ("LD_PRELOAD", tmp_path / library) if library == "banner.so" else ("LD_LIBRARY_PATH", tmp_path)
    environment = os.environ | dict([variable])
    bare, wrapped = (run(*prefix, "env", env=environment) for prefix in ([], wrap(tmp_path / "r")))
    assert wrapped.stdout == "banner\n" * (library == "banner.so") + bare.stdout  # the start script's shell
    assert records(tmp_path / "r")[0].finished and "Traceback" not in wrapped.stderr


def test_a_notice_that_cannot_be_written_does_not_kill_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCTUNE_MAX_SLOWDOWN", "lots")
    reader, broken = os.pipe()
    os.close(reader)
    with open(broken) as stderr:
        job = subprocess.run([*wrap(tmp_path), "echo", "ran"], stdout=subprocess.PIPE, stderr=stderr)
    assert (job.stdout, job.returncode) == (b"ran\n", 0)
