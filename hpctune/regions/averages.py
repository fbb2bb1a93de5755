"""The few statistics that the tracker needs. Importing `statistics` would take longer than all their use."""

from collections.abc import Collection, Sequence


def mean(values: Collection[float]) -> float:
    return sum(values) / len(values)


def median(values: Collection[float]) -> float:
    """The lower of the middle two."""
    return sorted(values)[(len(values) - 1) // 2]


def variation(values: Collection[float]) -> float:
    """The standard deviation as a share of the mean."""
    centre = mean(values)
    return float(mean([(value - centre) ** 2 for value in values]) ** 0.5 / centre) if centre else 0.0


def correlation(first: Sequence[float], second: Sequence[float]) -> float:
    """0 where either is constant."""
    spread = variation(first) * variation(second) * mean(first) * mean(second)
    products = [one * other for one, other in zip(first, second, strict=True)]
    return (mean(products) - mean(first) * mean(second)) / spread if spread else 0.0
