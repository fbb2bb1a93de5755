"""The one rule by which a node stands out from the others."""

from collections.abc import Sequence
from statistics import median

MIN_NODES = 3
MIN_DEVIATIONS = 4.0
MIN_POWER_SHARE = 0.05  # of the median node's mean power
MAD_TO_DEVIATION = 1.4826  # The median absolute deviation of a normal distribution is so much smaller.


def find_outliers(values: Sequence[float], least: float) -> dict[int, float]:
    """Finds the values that lie over four robust standard deviations from the median, and over `least`.

    Gives each one's index, and its distance as a multiple of that limit. The farthest comes first.
    """
    if len(values) < MIN_NODES:
        return {}
    usual = median(values)
    distances = [abs(value - usual) for value in values]
    limit = max(MIN_DEVIATIONS * MAD_TO_DEVIATION * median(distances), least, 1e-12)
    farthest_first = sorted(enumerate(distances), key=lambda item: -item[1])
    return {index: distance / limit for index, distance in farthest_first if distance > limit}
