"""Generated kernels with known answers, at one sample a second."""

import numpy as np
import pandas as pd

from hpctune.phases.table import Span
from hpctune.phases.training.examples import Example, ExampleSet

# All take the same time, and `flat` and `wave` the same mean power: neither gives the label away.
SHAPES = {
    "flat": lambda t: 200 + 0 * t,
    "wave": lambda t: 200 + 15 * np.sin(2 * np.pi * t / 8),
    "step": lambda t: np.where(t < len(t) / 3, 120, 260),
    "ramp": lambda t: 100 + 60 * t / len(t),
}


def kernel(label, random, samples=None):
    time = np.arange(samples or random.integers(55, 66))
    return SHAPES[label](time) + random.normal(0, 1.5, len(time))


def example_set(repeats=6, labels=tuple(SHAPES), seed=0):
    """Ids read `LABEL/SIZE/RUN`, with three runs to a size."""
    random = np.random.default_rng(seed)
    runs = [(label, run, kernel(label, random)) for run in range(repeats) for label in labels]
    examples = [
        Example(f"{label}/size{run // 3}/{run}", watts, [Span(0, len(watts), label)])
        for label, run, watts in runs
    ]
    return ExampleSet(examples, 1.0)


def joined(labels, seed=1, samples=None):
    """Watts, and the true edges."""
    random = np.random.default_rng(seed)
    pieces = [kernel(label, random, samples) for label in labels]
    return np.concatenate(pieces), np.cumsum([0, *map(len, pieces)])


def script(clock, size=1, seed=0):
    """A recording of six turns of three regions, at a share of the full clock."""
    random = np.random.default_rng(seed)
    turn = [
        ("compute", 40 / clock, 60 + 140 * clock**2, 0),
        ("memory", 30, 90 + 60 * clock, 0),
        ("output", 15, 75, 6),
    ]
    pieces, spans = [], []
    for label, samples, level, ripple in turn * 6:
        time = np.arange(round(samples * size * random.normal(1, 0.03)))
        pieces.append(level + ripple * np.sin(1.3 * time) + random.normal(0, 1.5, len(time)))
        start = spans[-1].end if spans else 0
        spans.append(Span(start, start + len(time), label))
    return Example(f"run{seed}", np.concatenate(pieces), spans)


def write_labelled(path, data):
    frames = [
        pd.DataFrame(
            {"trace_id": name, "label": spans[0].label, "t_s": np.arange(len(watts)), "watts": watts}
        )
        for name, watts, spans, _ in data.examples
    ]
    pd.concat(frames).to_csv(path, index=False)
    return path


def write_log(path, watts, time_s=None):
    pd.DataFrame({"t_s": np.arange(len(watts)) if time_s is None else time_s, "watts": watts}).to_csv(
        path, index=False
    )
    return path
