"""Real programs give the same bytes and status bare and wrapped, with and without perf events."""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import deny_perf
from tests.support.jobs import MELT, compile_c, records, wrap
from tests.support.slurm import MPI_ENVIRONMENT

PYTHON_SIGNALS = """
import asyncio, faulthandler, os, signal
faulthandler.enable()
async def main():
    heard = asyncio.Queue()
    asyncio.get_running_loop().add_signal_handler(signal.SIGALRM, heard.put_nowait, "alarm")
    for step in range(30):
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        print(step, sum(range(300_000)), await heard.get(), heard.qsize(), flush=True)
asyncio.run(main())
os.kill(os.getpid(), signal.SIGTERM)
"""
PERL = """
$SIG{$_} = sub { print "got $_[0]\\n" } for keys %SIG;
open my $noise, "<", "/dev/urandom";
for (1 .. 12) { print sysread($noise, my $bytes, 8 << 20), "\\n"; kill USR1 => $$ }
warn "done\\n"; exit 3;
"""
NODE = """
const fs = require("fs"), noise = fs.openSync("/dev/urandom"), bytes = Buffer.alloc(8 << 20);
let left = 20;
process.on("SIGUSR2", () => {
  console.log(fs.readSync(noise, bytes));
  --left ? next() : process.exit(4);
});
const next = () => setTimeout(() => process.kill(process.pid, "SIGUSR2"), 1);
setInterval(() => {}, 1000); next();
"""
JAVA = """
public class Faults {  // The JVM finds null pointers by SIGSEGV, and division by zero by SIGFPE.
  public static void main(String[] words) throws Exception {
    long sum = 0, faults = 0;
    for (int step = 0; step < 30_000_000; step++) {
      int[] cell = step % 100_003 == 0 ? null : new int[] {step};
      try { sum += cell[0] / (step % 70_001); } catch (RuntimeException error) { faults++; }
    }
    int count = new java.io.FileInputStream("/dev/urandom").read(new byte[64 << 20]);
    System.out.println(sum + " " + faults + " " + count);
  }
}
"""
BASH = """
trap 'echo usr1' USR1; trap 'echo ended; exit 5' EXIT
for step in {1..20}; do
  for ((i = 0; i < 5000; i++)); do :; done
  kill -USR1 $$; sleep 0.001 & wait $!; echo $?
done
"""
LAMMPS = f"exec lmp -in {MELT} -var steps 100 -log none > >(grep -A2 '^ *Step')"
long, needs = pytest.mark.long, pytest.mark.needs
PROGRAMS = {
    "dd": (["dd", "if=/dev/urandom", "of=/dev/null", "bs=16M", "count=8", "status=noxfer"], ()),
    "python -u": ([sys.executable, "-u", "-c", "for step in range(150): print(f'{step:<999999}')"], ()),
    "python signals": ([sys.executable, "-c", PYTHON_SIGNALS], ()),
    "perl": (["perl", "-e", PERL], needs("perl")),
    "node": (["node", "-e", NODE], needs("node")),
    "java": (["java", "Faults.java"], (long, needs("java"))),
    "bash": (["bash", "-c", BASH], long),
    "pipeline": (["sh", "-c", "seq 2000000 | sort -r --parallel=2 | gzip -1 | tee saved | gzip -d"], long),
    "copies": (["sh", "-c", "seq 9000000 >a; cp a b; cat a b >c; dd if=c bs=64M status=noxfer"], long),
    "xz": (["sh", "-c", "seq 3000000 >a; exec xz -1 -T2 a"], (long, needs("xz"))),
    "lammps": (["bash", "-c", LAMMPS], (long, needs("lmp"))),
}


class Outcome(NamedTuple):
    status: int
    output: str  # its start, and a checksum of the rest
    errors: list[bytes]
    files: dict[str, str]


def checksum(stream):
    return hashlib.file_digest(stream, "sha256").hexdigest()


def outcome_of(command, folder, environment=None):
    folder.mkdir()
    (folder / "Faults.java").write_text(JAVA)
    errors = folder.with_suffix(".errors")
    with errors.open("wb") as stderr:
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
        with subprocess.Popen(command, cwd=folder, env=os.environ | (environment or {}), **options) as job:
            output = job.stdout.read(2000).decode(errors="replace") + checksum(job.stdout)
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    lines = [line for line in errors.read_bytes().splitlines() if not line.startswith(b"hpctune: ")]
    return Outcome(job.returncode, output, lines, files)


def watched(folder, *flags):
    """At twenty times the usual rate, so that a short run meets as many samples as a long one."""
    return wrap(folder, "--quiet", "--policy", "monitor", "--sample-rate", 1000, *flags)


def assert_unchanged(command, folder):
    prefixes = {"bare": [], "perf": watched(folder / "perf-run")}
    prefixes["proc"] = [*deny_perf.PREFIX, *watched(folder / "proc-run")]
    with ThreadPoolExecutor() as pool:
        bare, perf, proc = pool.map(
            lambda name: outcome_of([*prefixes[name], *command], folder / name), prefixes
        )
    assert perf == bare
    assert proc == bare
    for sampler in ("perf", "proc"):
        assert records(folder / f"{sampler}-run")[0].sampler == sampler
    return bare


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    source = Path(__file__).with_name("programs") / "calls.c"
    return compile_c(source, tmp_path_factory.mktemp("calls"), "-pthread", "-w")


@pytest.mark.parametrize(
    "command", [pytest.param(command, id=name, marks=marks) for name, (command, marks) in PROGRAMS.items()]
)
def test_a_real_program_is_unchanged(command, tmp_path):
    assert assert_unchanged(command, tmp_path).status in (0, 3, 4, 5, -15)


@pytest.mark.needs("gcc")
def test_no_system_call_is_cut_short_and_no_thread_is_stopped(calls, tmp_path):
    assert assert_unchanged([calls, "1"], tmp_path).output.count("disturbed 0 times") == 8


@pytest.mark.needs("gcc")
def test_the_comparison_notices_the_stops_of_ptrace(calls, tmp_path):
    traced = outcome_of([*watched(tmp_path / "run", "--sampler", "ptrace"), calls, "0.7"], tmp_path / "job")
    assert 0 < traced.output.count("disturbed 0 times") < 8


@pytest.mark.needs("gcc", "mpirun")
def test_neither_probes_nor_visits_to_a_follower_disturb_a_thread(calls, tmp_path):
    launch = ["mpirun", "--oversubscribe", "-n", "2", calls, "5"]

    job = outcome_of(
        [*wrap(tmp_path / "run", "--quiet", "--virtual-node"), *launch], tmp_path / "job", MPI_ENVIRONMENT
    )

    assert (job.status, job.output.count("disturbed 0 times")) == (0, 16)
    (record,) = records(tmp_path / "run")
    assert record.observed_ranks == [0, 1]
    assert any(region.work_unit.startswith("call of") for region in record.regions if region.windows)
