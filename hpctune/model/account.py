"""A job's account: what each node spent, and what the same work costs untuned.

Entries hold joules and seconds only, so they can be added. `job_saving` alone makes percentages of them.
"""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from msgspec import Struct

from hpctune.model.settings import CallPath

INTERVAL_SIGMAS = 2.0
MAX_MARGIN_PERCENT = 10.0  # A wider interval says nothing.
MAX_STUCK_SHARE = 0.01  # of a node's time
MAX_UNMETERED_SHARE = 0.1  # of the node-seconds; less is filled in at the mean power
GUESS_SHORTFALL_W = 200.0
OVERHEAD_SIGMA_SHARE = 0.25  # of the overhead, which rests in part on the usual cost of an interrupt
# Comparing neighbouring stretches of time misses slow effects, such as that a cooler chip leaks less.
SLOW_EFFECTS_SIGMA_SHARE = 0.03  # of the saving


class Estimate(Struct, frozen=True):
    """A measured percentage with its 95% interval."""

    percent: float
    low: float
    high: float


class Entry(Struct, frozen=True, omit_defaults=True):
    """One span of a node's time. Its joules are as metered, without the power offset."""

    region: CallPath | None
    seconds: float
    joules: float
    lost_s: float = 0.0  # this span's work takes `seconds - lost_s` at the node's own setting,
    saved_j: float = 0.0  # and `joules + saved_j`
    sigma_s: float = 0.0  # the standard error of `lost_s`
    sigma_j: float = 0.0  # that of `saved_j`, apart from what `sigma_s` brings with it
    unmeasured_s: float = 0.0  # Time that was not measured may put `lost_s` off by this much more.
    cooling_j: float = 0.0  # A cooler chip may have saved this much more than `saved_j`.


class NodeAccount(Struct, frozen=True):
    """The entries cover all of the node's time, but for suspensions. One that was not tuned saves zero."""

    entries: list[Entry] = []
    compared: bool = False  # whether tuned windows were set against windows at the node's own setting
    tuned_s: float = 0.0  # during which a policy held the knobs
    overhead_s: float = 0.0  # that hpctune's own work took from the job
    unmetered_s: float = 0.0  # whose joules the entries lack
    suspended_s: float = 0.0
    stuck_s: float = 0.0  # at a setting that could not be taken back, and was compared with nothing
    offset_range_w: tuple[float, float] | None = None  # in which the power offset lies, where it is a guess

    @property
    def seconds(self) -> float:
        return sum(entry.seconds for entry in self.entries)


class Saving(NamedTuple):
    """Against the same work without hpctune. Energy includes the power offset."""

    energy: Estimate | None  # None where the meters missed too much
    slowdown: Estimate
    saved_j: tuple[float, float, float] | None  # with the ends of its interval


class _NodeTotals(NamedTuple):
    seconds: float
    joules: float
    lost_s: float
    saved_j: float
    sigma_s: float
    sigma_j: float
    unmeasured_s: float
    guessed_j: float
    cooling_j: float

    @property
    def margin_s(self) -> float:
        return INTERVAL_SIGMAS * self.sigma_s + self.unmeasured_s


def job_saving(accounts: Sequence[tuple[NodeAccount, float]], missing_nodes: int = 0) -> Saving | None:
    """From each node's account and power offset. None if nothing was compared, or too little to tell."""
    saving = _saving_at(accounts, missing_nodes)
    if not (saving and saving.energy and saving.saved_j and any(each.offset_range_w for each, _ in accounts)):
        return saving
    # Where the offset is a guess, the interval must hold for the lowest and the highest that is likely.
    percents, joules = [saving.energy.low, saving.energy.high], list(saving.saved_j)
    for end in (0, 1):
        shifted = [(each, each.offset_range_w[end] if each.offset_range_w else w) for each, w in accounts]
        other = _saving_at(shifted, missing_nodes)
        if not (other and other.energy and other.saved_j):
            return Saving(None, saving.slowdown, None)
        percents += other.energy.low, other.energy.high
        joules += other.saved_j
    energy = Estimate(saving.energy.percent, min(percents), max(percents))
    return Saving(energy, saving.slowdown, (saving.saved_j[0], min(joules), max(joules)))


def offset_range_w(guess_w: float) -> tuple[float, float]:
    """Fans, supplies and network cards draw from half to nearly three times what is guessed for them."""
    return guess_w / 2, guess_w + max(GUESS_SHORTFALL_W, guess_w / 2)


def _saving_at(accounts: Sequence[tuple[NodeAccount, float]], missing_nodes: int) -> Saving | None:
    accounts = [(account, offset_w) for account, offset_w in accounts if account.seconds > 0]
    compared = [account for account, _ in accounts if account.compared]
    metered_s = sum(account.seconds - account.unmetered_s for account, _ in accounts)
    is_stuck = any(account.stuck_s > MAX_STUCK_SHARE * account.seconds for account, _ in accounts)
    if not compared or metered_s <= 0 or is_stuck:
        return None
    mean_w = sum(entry.joules for account, _ in accounts for entry in account.entries) / metered_s
    nodes = [_totals(account, offset_w, mean_w) for account, offset_w in accounts]
    longest_s = max(account.tuned_s for account in compared)
    slowdown = _slowdown(
        [
            node
            for node, (account, _) in zip(nodes, accounts, strict=True)
            if _tuned_throughout(account, longest_s)
        ]
    )
    # A large slowdown, as under a power cap, is worth telling if it is known to within a factor of two.
    if slowdown.high - slowdown.percent > max(MAX_MARGIN_PERCENT, slowdown.percent):
        return None
    node_seconds = sum(node.seconds for node in nodes)
    if 1 - metered_s / node_seconds > MAX_UNMETERED_SHARE:
        return Saving(None, slowdown, None)

    absent_j = missing_nodes * sum(node.joules for node in nodes) / len(nodes)
    spent_j, saved_j = sum(node.joules for node in nodes) + absent_j, sum(node.saved_j for node in nodes)
    # A job's nodes wait for each other, so their errors are alike and do not average out.
    margin_j = INTERVAL_SIGMAS * math.hypot(
        sum(node.sigma_j for node in nodes), SLOW_EFFECTS_SIGMA_SHARE * saved_j
    )
    margin_j += abs(saved_j) * sum(node.guessed_j for node in nodes) / spent_j
    margin_j += sum(node.unmeasured_s * (node.joules + node.saved_j) / node.seconds for node in nodes)
    # For the same reason a node that was not tuned may have lost as much time as the tuned ones.
    job_loss = max(0.0, 1 - 1 / (1 + slowdown.high / 100))
    waited_j = absent_j * job_loss + sum(
        node.joules * max(0.0, job_loss - node.lost_s / node.seconds)
        for node, (account, _) in zip(nodes, accounts, strict=True)
        if not _tuned_throughout(account, longest_s)
    )
    cooling_j = sum(node.cooling_j for node in nodes)
    joules = saved_j, saved_j - margin_j - waited_j, saved_j + margin_j + cooling_j
    if spent_j + joules[1] <= 0 or 100 * margin_j / spent_j > MAX_MARGIN_PERCENT:
        return Saving(None, slowdown, None)
    return Saving(Estimate(*(round(100 * j / (spent_j + j), 3) for j in joules)), slowdown, joules)


def _tuned_throughout(account: NodeAccount, longest_s: float) -> bool:
    """Whether the node was tuned whenever any was, and so saw all of the job's slowdown."""
    return account.compared and account.tuned_s >= 0.95 * longest_s


def _totals(account: NodeAccount, offset_w: float, mean_w: float) -> _NodeTotals:
    entries, seconds, guessed_j = account.entries, account.seconds, account.unmetered_s * mean_w
    joules = sum(entry.joules for entry in entries) + guessed_j + offset_w * seconds
    tuning_s, watts = sum(entry.lost_s for entry in entries), joules / seconds
    overhead_sigma_s = OVERHEAD_SIGMA_SHARE * account.overhead_s
    time_sigmas_j = (
        e.sigma_s * ((e.joules + e.saved_j) / e.seconds + offset_w) for e in entries if e.seconds
    )
    return _NodeTotals(
        seconds,
        joules,
        lost_s=tuning_s + account.overhead_s,
        saved_j=sum(entry.saved_j for entry in entries) - offset_w * tuning_s - watts * account.overhead_s,
        sigma_s=math.hypot(overhead_sigma_s, *(entry.sigma_s for entry in entries)),
        sigma_j=math.hypot(watts * overhead_sigma_s, *time_sigmas_j, *(entry.sigma_j for entry in entries)),
        unmeasured_s=sum(entry.unmeasured_s for entry in entries),
        guessed_j=guessed_j,
        cooling_j=sum(entry.cooling_j for entry in entries),
    )


def _slowdown(nodes: list[_NodeTotals]) -> Estimate:
    """The middle node's, since the worst of many is mostly the unluckiest; unless one is surely worse."""
    loss, margin = median_low((node.lost_s / node.seconds, node.margin_s / node.seconds) for node in nodes)
    worst = max(nodes, key=lambda node: (node.lost_s - 2 * node.margin_s) / node.seconds)
    if (worst.lost_s - 2 * worst.margin_s) / worst.seconds > loss:
        loss, margin = worst.lost_s / worst.seconds, worst.margin_s / worst.seconds
    losses = (min(0.99, loss + side * margin) for side in (0, -1, 1))
    return Estimate(*(round(100 * loss / (1 - loss), 3) for loss in losses))
