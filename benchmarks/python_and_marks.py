"""What Python frames and marks cost. Usage: python benchmarks/python_and_marks.py [ROUNDS]

Samplers take turns on the same program, and each is charged the CPU time of its own process.
"""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from hpctune import marks
from hpctune.sampling.annotating import AnnotatingSampler
from hpctune.sampling.choose import open_sampler

RATE_HZ = 100
WATCH_S = 4.0
INCLUDE = Path(marks.__file__).with_name("include")

PYTHON_PROGRAM = """
import zlib
def descend(depth):
    return descend(depth - 1) if depth else (sum(range(20000)), zlib.compress(bytes(range(256)) * 200))
while True:
    descend(10)
"""
NATIVE_PROGRAM = "int main(void) { for (volatile long count = 0;; count++) {} }"
MARK_LOOPS = {
    "C": ("gcc", "loop.c", '#include "hpctune.h"\nint main(void) { for (int i = 0; i < %d; i++) { %s } }'),
    "Fortran": ("gfortran", "loop.f90", "use hpctune\ndo i = 1, %d\n%s\nend do\nend"),
}
CALLS = {
    "parameter": (['hpctune_parameter("grid", "fine")'], 'marks.parameter("grid", "fine")'),
    "region": (['hpctune_begin("solve")', "hpctune_end()"], 'with marks.region("solve"): pass'),
    "progress": (["hpctune_progress(1)"], "marks.progress()"),
}


def hpctune_cpu_s(command: list[str], annotated: bool) -> float:
    with subprocess.Popen(["sh", "-c", 'read go; exec "$@"', "sh", *command], stdin=subprocess.PIPE) as job:
        try:
            began_s = time.process_time()
            native = open_sampler("perf", job.pid, RATE_HZ, None)
            sampler = AnnotatingSampler(native) if annotated else native
            job.stdin.close()
            until_s = time.monotonic() + WATCH_S
            while time.monotonic() < until_s:
                sampler.wait(0.1, [])
            sampler.close()
            return time.process_time() - began_s
        finally:
            job.kill()


def py_spy_cpu_s(command: list[str], mode: str) -> float:
    with subprocess.Popen(command) as job:
        try:
            time.sleep(0.2)
            record = f"py-spy record {mode} -f raw -o {os.devnull} -r {RATE_HZ} -p {job.pid}".split()
            spy = subprocess.Popen(record, stdout=subprocess.DEVNULL)
            time.sleep(WATCH_S)
            spy.send_signal(signal.SIGINT)
            _, status, usage = os.wait4(spy.pid, 0)
            spy.returncode = os.waitstatus_to_exitcode(status)
            if spy.returncode:
                raise SystemExit("py-spy failed")
            return usage.ru_utime + usage.ru_stime
        finally:
            job.kill()


def compare_samplers(rounds: int, folder: Path) -> None:
    subprocess.run(["gcc", "-xc", "-", "-o", folder / "spin"], input=NATIVE_PROGRAM, text=True, check=True)
    python, native = [sys.executable, "-c", PYTHON_PROGRAM], [str(folder / "spin")]
    cases = {
        "C program, native stacks only": lambda: hpctune_cpu_s(native, annotated=False),
        "C program, looking for marks": lambda: hpctune_cpu_s(native, annotated=True),
        "Python, native stacks only": lambda: hpctune_cpu_s(python, annotated=False),
        "Python, both kinds of frames": lambda: hpctune_cpu_s(python, annotated=True),
    }
    if shutil.which("py-spy"):
        cases["Python, py-spy --native"] = lambda: py_spy_cpu_s(python, "--native")
        cases["Python, py-spy --nonblocking"] = lambda: py_spy_cpu_s(python, "--nonblocking")
    results = [{name: measure() for name, measure in cases.items()} for _ in range(rounds)]
    print(f"Share of a core at {RATE_HZ} Hz, set-up included: median (range) of {rounds} runs of {WATCH_S} s")
    for name in cases:
        shares = [100 * result[name] / WATCH_S for result in results]
        print(f"  {name:32}{statistics.median(shares):6.2f}%  ({min(shares):.2f} to {max(shares):.2f})")


def compiled_mark_ns(language: str, calls: list[str], folder: Path) -> float:
    compiler, name, template = MARK_LOOPS[language]
    count = 1_000_000
    body = "".join(f"{call};" if language == "C" else f"call {call}\n" for call in calls)
    (folder / name).write_text(template % (count, body))
    module = [INCLUDE / "hpctune.f90"] if language == "Fortran" else []
    subprocess.run([compiler, "-O2", f"-I{INCLUDE}", *module, name], cwd=folder, check=True)
    return min(timeit.repeat(lambda: subprocess.run(folder / "a.out"), number=1, repeat=3)) / count * 1e9


def time_marks(folder: Path) -> None:
    print("Nanoseconds per mark")
    for name, (calls, statement) in CALLS.items():
        costs_ns = {language: compiled_mark_ns(language, calls, folder) for language in MARK_LOOPS}
        costs_ns["Python"] = min(timeit.repeat(statement, number=10_000, globals={"marks": marks})) * 1e5
        print(f"  {name:10}", *(f"{language} {cost_ns:<7.0f}" for language, cost_ns in costs_ns.items()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        time_marks(Path(scratch))
        compare_samplers(int(sys.argv[1]) if len(sys.argv) > 1 else 5, Path(scratch))
