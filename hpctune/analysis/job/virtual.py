"""What the virtual nodes' own model says of a simulated job."""

from collections.abc import Sequence

from hpctune.store.records import NodeRecord, VirtualAccount


def virtual_account(records: Sequence[NodeRecord]) -> VirtualAccount | None:
    """Joins the nodes' accounts: energy and power are added, and times are averaged."""
    accounts = [record.virtual for record in records if record.virtual]
    if not accounts:
        return None
    nodes = len({record.node for record in records if record.virtual})
    return VirtualAccount(
        time_s=sum(account.time_s for account in accounts) / nodes,
        energy_j=sum(account.energy_j for account in accounts),
        untuned_time_s=sum(account.untuned_time_s for account in accounts) / nodes,
        untuned_energy_j=sum(account.untuned_energy_j for account in accounts),
        unmetered_w=sum(account.unmetered_w for account in accounts) / len(accounts) * nodes,
    )


def virtual_percentages(account: VirtualAccount) -> tuple[float, float] | None:
    """The saving, unmetered power included, and the slowdown, by a virtual node's own account."""
    untuned_j = account.untuned_energy_j + account.unmetered_w * account.untuned_time_s
    if untuned_j <= 0 or account.untuned_time_s <= 0:
        return None
    used_j = account.energy_j + account.unmetered_w * account.time_s
    return 100 * (1 - used_j / untuned_j), 100 * (account.time_s / account.untuned_time_s - 1)
