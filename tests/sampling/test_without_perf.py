"""Where perf events are refused, a job is watched through /proc and its memory, and is never stopped."""

import subprocess
import sys
from pathlib import Path

import pytest

from hpctune.proc_stat import TICK_S, read_status
from hpctune.sampling.sampler import Exec, Sample
from tests.support import deny_perf
from tests.support.annotated import paths_to, samples_of
from tests.support.jobs import INCLUDE, as_json, compile_c, records, run, wrap
from tests.support.sampled import SampledJob, build, names

pytestmark = pytest.mark.needs("gcc")
TARGET = Path(__file__).parent / "python/target.py"
MARKED = """
#include <time.h>
#include "hpctune.h"
int main(void) {
  hpctune_begin("solve");
  for (; clock() < 4 * CLOCKS_PER_SEC; hpctune_progress(1))
    for (volatile int i = 0; i < 1000000; i++) {}
}
"""
CHOOSE = """
import sys
from hpctune.sampling.choose import open_sampler
import hpctune.rank.watcher
print(open_sampler("auto", int(sys.argv[1]), 10).name, "hpctune.sampling.ptrace" in sys.modules)
print(sorted({"numpy", "pyarrow", "rich", "typer", "elftools"} & set(sys.modules)))
"""


def test_the_default_takes_proc_and_imports_nothing_heavy():
    printed = subprocess.check_output([*deny_perf.PREFIX, sys.executable, "-c", CHOOSE, "1"], text=True)
    assert printed.splitlines() == ["proc False", "[]"]


def test_a_compiled_program_is_one_frame_that_stands_for_its_cpu_time():
    with SampledJob("proc", [build("steps.c")]) as job:
        job.hear()
        job.until(lambda: len(job.found(Sample)) > 20)
        samples, used_s = job.found(Sample), read_status(job.pid).cpu_ticks * TICK_S
        assert names(samples[-1].frames) == ["[steps]"]
        assert sum(sample.weight_s for sample in samples) == pytest.approx(used_s, abs=0.05)
        assert int(job.task_status("voluntary_ctxt_switches")) < 10  # each stop would add one


def test_an_exec_is_reported_and_gives_the_new_programs_name():
    with SampledJob("proc", [build("spin.c")], {"THEN": str(build("steps.c"))}) as job:
        job.until(lambda: ["[steps]"] in [names(sample.frames) for sample in job.found(Sample)])
        assert job.pid in [event.pid for event in job.found(Exec)]


def test_python_threads_and_forked_children_have_their_own_stacks():
    samples = samples_of(sys.executable, TARGET, "threads", kind="proc")
    assert set(paths_to(samples, "in_child")) == {("target.py", "threads", "in_child")}
    assert {path[0].rpartition(".")[2] for path in paths_to(samples, "in_thread")} == {"_bootstrap"}


def test_a_marked_program_is_tuned_and_one_line_says_what_was_lost(tmp_path):
    (tmp_path / "app.c").write_text(MARKED)
    program = compile_c(tmp_path / "app.c", tmp_path, f"-I{INCLUDE}")

    # The learner's first step is random, and with this seed it is not "stay".
    flags = "--virtual-node", "--policy", "paper", "--seed", 1
    result = run(*deny_perf.PREFIX, *wrap(tmp_path / "r", *flags), program)

    (record,) = records(tmp_path / "r")
    (region,) = [region for region in record.regions if region.windows]
    assert (result.returncode, record.sampler, region.path) == (0, "proc", ("[app]", "solve"))
    assert len(record.outcome.maps[0].cells) > 1
    (line,) = [line for line in as_json("report", tmp_path / "r")["notices"] if "perf" in line]
    assert "only Python functions and marks" in line
    assert "an administrator can allow them with kernel.perf_event_paranoid=2" in line
    assert result.stderr.count(line) == 1


def test_the_doctor_says_what_is_lost_and_how_to_allow_perf_events():
    said = " ".join(run(*deny_perf.PREFIX, "hpctune", "doctor", "--json").stdout.split())
    assert "Only Python programs and programs with marks can be tuned" in said
    assert "kernel.perf_event_paranoid=2" in said
