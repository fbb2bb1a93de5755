"""Says in words what a node's meters cover."""

from collections.abc import Iterable

# By the first word of a meter's name, in the order in which they are listed.
_WORDS = {
    "node": "the whole node",
    "platform": "the whole node",
    "ipmi": "the whole node",
    "acpi": "the whole node",
    "module": "CPU and GPU modules",
    "package": "CPU packages",
    "dram": "DRAM",
    "gpu": "GPUs",
}


def kind_of(domain: str) -> str:
    """`gpu` for `gpu-0000:c1:00.0`."""
    return domain.partition("-")[0]


def in_words(domains: Iterable[str]) -> str:
    """Such as "CPU packages, DRAM and GPUs". It takes the domains' names or their kinds."""
    kinds = set(map(kind_of, domains))
    words = list(dict.fromkeys(word for kind, word in _WORDS.items() if kind in kinds))
    words += sorted(kinds - _WORDS.keys())
    if len(words) > 1:
        return f"{', '.join(words[:-1])} and {words[-1]}"
    return words[0] if words else "what the meters read"
