"""Plain words for hpctune's own terms, and the sentences that reports and closing lines share."""

import re
from collections.abc import Iterable

from hpctune.analysis.job import JobSummary
from hpctune.analysis.verdict import Verdict
from hpctune.model.events import VISIT
from hpctune.model.text import plain
from hpctune.views import units

MAX_NAMED_NODES = 4

_OPENINGS = {
    "keep": "Keep hpctune on",
    "drop": "Drop hpctune for this job",
    "undecided": "Undecided",
    "untuned": "Not tuned",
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
    """Nothing for the default."""
    return "" if name == "guarded" else _POLICIES.get(name, f"--policy {name}")


def work(unit: str | None) -> str:
    return "pass through the region" if unit == VISIT else plain(unit or "unit of work")[:80]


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
