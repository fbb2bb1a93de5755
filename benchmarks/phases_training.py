"""CPU time of `hpctune train` and `hpctune evaluate` on 60 generated traces of about 600 samples each.

Usage: python benchmarks/phases_training.py
"""

import tempfile
from pathlib import Path

import numpy as np
from phases_speed import command, traces

from hpctune.phases.table import Span
from hpctune.phases.training.examples import Example, ExampleSet


def main():
    random = np.random.default_rng(0)
    examples = []
    for run in range(15):
        for label in traces.SHAPES:
            watts = traces.kernel(label, random, random.integers(550, 651))
            examples.append(Example(f"{label}/{run}", watts, [Span(0, len(watts), label)]))
    with tempfile.TemporaryDirectory() as folder:
        labelled = traces.write_labelled(Path(folder, "set.csv"), ExampleSet(examples, 1.0))
        for _ in range(3):
            print("train   ", command("train", labelled, "--out", Path(folder, "model")))
            print("evaluate", command("evaluate", labelled))
        print(
            "evaluate, 300 trials in 10 folds", command("evaluate", labelled, "--trials", 300, "--folds", 10)
        )


if __name__ == "__main__":
    main()
