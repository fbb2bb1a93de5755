"""Data augmentation: what a kernel's power might look like with another input, clock or core count."""

import numpy as np

from hpctune.phases.series import Floats

LENGTH_OCTAVES = 1.25  # Copies are from 0.42 to 2.4 times as long.
ENDS_SHARE = 0.1  # This share at each end of a run is taken for its start-up and its wind-down.


def stretch(watts: Floats, factor: float) -> Floats:
    """The same curve over a longer or shorter time, so with a slower or faster ripple."""
    samples = max(2, round(len(watts) * factor))
    return np.interp(np.linspace(0, len(watts) - 1, samples), np.arange(len(watts)), watts)


def crop_or_tile(watts: Floats, factor: float) -> Floats:
    """Fewer or more iterations: both ends and the ripple stay, and the middle is cut short or repeated."""
    samples = max(2, round(len(watts) * factor))
    head = int(ENDS_SHARE * min(samples, len(watts)))
    tail = len(watts) - head
    return np.concatenate([watts[:head], np.resize(watts[head:tail], samples - 2 * head), watts[tail:]])


def _move_blocks(watts: Floats, factor: float, block: int) -> Floats:
    """Every sub-step gets longer or shorter. Whole blocks of samples move, which keeps the ripple."""
    index = np.arange(max(2, round(len(watts) * factor)))
    from_start = np.rint(index // block * block / factor).astype(int) + index % block
    source = np.where(index < len(index) / 2, from_start, len(watts) - 1 - from_start[::-1])
    moved: Floats = watts.take(source, mode="clip")
    return moved


def at_another_length(watts: Floats, random: np.random.Generator) -> Floats:
    factor = 2 ** random.uniform(-LENGTH_OCTAVES, LENGTH_OCTAVES)
    way = random.random()
    if way < 0.4:
        return stretch(watts, factor)
    if way < 0.6:
        return _move_blocks(watts, factor, int(random.integers(5, 24)))
    if way < 0.75:
        return crop_or_tile(watts, factor)
    return _move_blocks(watts, 2 ** random.normal(0, 0.15), 6)


def deeper_or_flatter(watts: Floats, random: np.random.Generator) -> Floats:
    middle = np.median(watts)
    changed: Floats = middle + (watts - middle) * 2 ** random.normal(0, 0.3)
    return changed
