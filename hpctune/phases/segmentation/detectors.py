"""The change-point detectors that can be chosen by name. Each gives edges, both ends included."""

from collections.abc import Callable
from functools import partial

import numpy as np

from hpctune.model.errors import HpctuneError
from hpctune.phases.paper.binary_segmentation import wild_binary_segmentation
from hpctune.phases.segmentation.merging import segment
from hpctune.phases.series import Floats, Indices

MIN_SIZE = 2
MAX_RUPTURES_SAMPLES = 100_000  # Their time grows with the square of a steady stretch's length.


def bic_penalty(watts: Floats) -> float:
    """What one change in the mean must take off the squared error."""
    noise_variance = max(np.mean(np.diff(watts) ** 2) / 2, 1e-12)
    return float(3 * noise_variance * np.log(len(watts)))


def _from_ruptures(search: str, watts: Floats, **options: object) -> Indices:
    try:
        import ruptures  # The import takes a second, and few commands need it.
    except ModuleNotFoundError as error:
        raise HpctuneError(
            "this detector needs ruptures, which installs only on Python 3.13 or older: use --detector merge."
        ) from error
    if len(watts) > MAX_RUPTURES_SAMPLES:
        raise HpctuneError(
            f"this detector is too slow for over {MAX_RUPTURES_SAMPLES:,} samples: use --detector merge."
        )
    if len(watts) < 2 * MIN_SIZE:
        return np.array([0, len(watts)])
    fitted = getattr(ruptures, search)(min_size=MIN_SIZE, **options).fit(watts - watts.mean())
    return np.array([0, *fitted.predict(pen=bic_penalty(watts))], dtype=np.intp)


DETECTORS: dict[str, Callable[[Floats], Indices]] = {
    "merge": segment,
    "wild": wild_binary_segmentation,
    "pelt": partial(_from_ruptures, "KernelCPD", kernel="linear"),  # This is PELT with the l2 cost, in C.
    "binseg": partial(_from_ruptures, "Binseg", model="l2", jump=1),
    "bottomup": partial(_from_ruptures, "BottomUp", model="l2", jump=1),
}
