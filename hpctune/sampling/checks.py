"""Says so when the samples are too few or too short to find regions in, and why."""

import os
from collections import Counter

from hpctune.proc_stat import TICK_S
from hpctune.sampling.sampler import Sample, SamplingNotice
from hpctune.sampling.threads import is_private, process_tree, program_name, scheduled_s, thread_ids

_FIRST_CHECK_S = 1.0  # Later ones come at twice the age.
_ENOUGH_PERIODS = 6  # of CPU time, before a lack of samples means anything
_ENOUGH_SAMPLES = 40
_MANY_THREADS = 8
_STARVED_S, _STARVED_FACTOR = 2.0, 20  # of waiting for a CPU, and against the time on one


class SampleChecks:
    def __init__(self, pid: int, sampler_name: str, now_s: float) -> None:
        self.due_s = now_s + _FIRST_CHECK_S
        self._pid, self._sampler_name, self._began_s = pid, sampler_name, now_s
        self._ticks: dict[int, tuple[int, int]] = {}  # user and all, by process, at the last verdict
        self._samples = self._recent_samples = 0
        self._recent_s = 0.0
        self._cut_in: Counter[str] = Counter()

    def add(self, sample: Sample) -> None:
        self._samples += 1
        self._recent_samples += 1
        self._recent_s += sample.weight_s
        if not sample.complete:
            self._cut_in[sample.frames[0].module if sample.frames else ""] += 1

    def notices(self, now_s: float, rate_hz: float) -> list[SamplingNotice]:
        self.due_s = 2 * now_s - self._began_s
        found = []
        if cause := self._why_few(rate_hz):
            found.append(
                SamplingNotice(now_s, "few samples", f"the program gives next to no samples: {cause}")
            )
        if self._samples >= _ENOUGH_SAMPLES and self._cut_in.total() > self._samples / 3:
            file = self._cut_in.most_common(1)[0][0] or "code of no file"
            line = (
                f"many samples lack their callers, mostly above {file}, so regions may be missed. "
                "Its unwind tables are missing or unreadable (build with -fasynchronous-unwind-tables), "
                "its stack is too deep, or the process may not be traced."
            )
            found.append(SamplingNotice(now_s, "cut-off stacks", line))
        return found

    def _why_few(self, rate_hz: float) -> str | None:
        ran_s, queued_s = scheduled_s(os.getpid(), os.getpid())
        if self._samples < _ENOUGH_SAMPLES and queued_s > max(_STARVED_S, _STARVED_FACTOR * ran_s):
            return "its threads leave hpctune no CPU time. Start no more busy threads than there are CPUs."
        ticks = {pid: (s.user_ticks, s.cpu_ticks) for pid, s in process_tree(self._pid).items()}
        user_s, cpu_s = (
            TICK_S * sum(now[field] - self._ticks.get(pid, (0, 0))[field] for pid, now in ticks.items())
            for field in (0, 1)
        )
        in_kernel = cpu_s > max(5 * user_s, 2.0)  # Start-up takes less.
        if (cpu_s if in_kernel else user_s) * rate_hz < _ENOUGH_PERIODS:
            return None
        least_sampled_s = 0.2 * user_s + (0.4 if in_kernel else 0.0)
        is_covered = self._recent_samples >= _ENOUGH_PERIODS or self._recent_s > least_sampled_s
        self._ticks, self._recent_samples, self._recent_s = ticks, 0, 0.0
        if is_covered:
            return None
        busiest = max(ticks, key=ticks.__getitem__)
        if is_private(busiest):
            return (
                f"the kernel refuses to sample {program_name(busiest)}, as it does any program that its user "
                "may not read or that is set-user-id. Ask its owner for read permission."
            )
        if in_kernel:
            return "it spends its time in system calls, which are not sampled."
        threads = max(map(len, map(thread_ids, ticks)))
        if self._sampler_name != "perf":
            return (
                f"its {threads} threads work in short bursts, and without perf events only threads that "
                "are running just then are seen."
            )
        if threads > _MANY_THREADS:
            return f"its work is spread over {threads} threads that are mostly idle or soon end."
        return "its work is done in threads or processes that end before they can be sampled."
