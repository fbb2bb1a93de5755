"""Plain words for hpctune's own terms, and the sentences that reports and closing lines share."""

import re
from collections.abc import Iterable

from hpctune.analysis.job import JobSummary
from hpctune.analysis.job.power_cap import PowerCap
from hpctune.analysis.job.work import Work
from hpctune.analysis.verdict import Verdict, effect_in_words, pace_in_words
from hpctune.model.account import Estimate
from hpctune.model.events import VISIT
from hpctune.model.text import plain
from hpctune.views import units

MAX_NAMED_NODES = 4

_OPENINGS = {
    "keep": "Keep hpctune on",
    "drop": "Drop hpctune for this job",
    "undecided": "Undecided",
    "untuned": "Not tuned",
    "over-cap": "Over the power cap",
}
_POLICIES = {"monitor": "watched only", "static": "fixed clocks", "paper": "tuned by Q-learning"}
_AXES = {"uncore": "the clock of a processor's shared cache and memory links"}
_UNNAMED_FUNCTION = re.compile(r"(.+)@[0-9a-f]+\+0x[0-9a-f]+")


def verdict_sentence(verdict: Verdict) -> str:
    more = f"; a run about {units.about(verdict.needs_s)} longer may decide" if verdict.needs_s else ""
    return f"{_OPENINGS[verdict.action]}: {plain(verdict.reason).rstrip('.')}{more}."


def missing_nodes(job: JobSummary) -> str:
    """Such as "n3 and n7", or "2 nodes" where they have no names."""
    count, names, _ = job.missing
    if not names:
        return units.counted(count, "node")
    more = [f"{count - MAX_NAMED_NODES:,} more"] if count > MAX_NAMED_NODES else []
    return listed([*map(plain, names[:MAX_NAMED_NODES]), *more])


def policy(name: str) -> str:
    """The default policy goes unmentioned."""
    return "" if name == "guarded" else _POLICIES.get(name, f"--policy {name}")


def work(unit: str | None) -> str:
    return "pass through the region" if unit == VISIT else plain(unit or "unit of work")[:80]


def steps(work: Work, is_partial: bool) -> str:
    """Such as "1,200 steps: 9.80 a second, 31.2 J each"."""
    noun, joint, rest = re.split(r"( of | in |$)", plain(work.unit)[:80], maxsplit=1)
    count = units.counted(round(work.total), noun) + joint + rest
    each = ""
    if work.joules_per_unit is not None:
        each = f", {'at least ' if is_partial else ''}{units.joules(work.joules_per_unit)} each"
    return f"{'about ' if work.is_estimated else ''}{count}: {units.significant(work.per_s)} a second{each}"


def power_under_cap(cap: PowerCap) -> str:
    if cap.mean_w is None:
        return units.NOT_MEASURED
    over = f"over {cap.in_words} for {cap.share_over:.1%} of the time"
    return f"{cap.mean_w:,.1f} W per node, and {over}"


def with_host_share(job: JobSummary) -> str:
    """A clause to follow the metered energy of a job on a shared node. It is empty for any other job."""
    if job.host_share is None:
        return ""
    host_j = sum(node.offset_w * node.runtime_s for node in job.nodes.values())
    return (
        f", plus an estimated {units.joules(host_j)} for its {job.host_share:.0%} share of the host, "
        "which the saving counts too"
    )


def saving(saved: Estimate) -> str:
    return units.interval(saved) if round(saved.percent, 1) >= 0 else f"nothing: it {effect_in_words(saved)}"


def modelled(saving_percent: float, slowdown_percent: float) -> str:
    if round(saving_percent, 1) < 0:
        return f"used {-saving_percent:.1f}% more energy and {pace_in_words(slowdown_percent)}"
    return f"saved {saving_percent:z.1f}% of the energy and {pace_in_words(slowdown_percent)}"


def axes_explained(axes: Iterable[str]) -> str:
    return "".join(f" The {axis} is {_AXES[axis]}." for axis in axes if axis in _AXES)


def debug_hint(functions: Iterable[str]) -> str:
    """For names such as libm.so.6@a2390ca9+0xc2ee0, which are a file and an address."""
    files = dict.fromkeys(
        plain(found[1]) for name in functions if (found := _UNNAMED_FUNCTION.fullmatch(name))
    )
    if not files:
        return ""
    names = listed(list(files)[:3])
    return f"To see names for the addresses in {names}, install its debug package, or build it with -g."


def listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
