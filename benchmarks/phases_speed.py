"""Speed and memory of phase recognition, as ratios within one run.

Usage: python benchmarks/phases_speed.py segment|label|scale|day|rows|nodes [--set LABELLED] [--nodes N]

`label`, `scale` and `day` train on a labelled set, or on generated kernels if none is given.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[1]))

from hpctune.analysis.phases.examples import read_examples
from hpctune.phases.evaluation.scoring import right_samples
from hpctune.phases.evaluation.trials import join, make_folds
from hpctune.phases.model import PhaseModel
from hpctune.phases.options import EvaluationOptions, LabelOptions, TrainOptions
from hpctune.phases.segmentation.detectors import bic_penalty
from hpctune.phases.segmentation.merging import segment
from hpctune.power_logs.options import LogOptions
from hpctune.views.phases.files import save_model
from tests.support import runs, traces

DAY_SAMPLES = 864_000


def timed(work, repeats=1):
    """The best time, and the result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return min(times), result


def steps(samples):
    """Levels 2 to 10 noise deviations apart, for 100 to 900 samples each."""
    random = np.random.default_rng(0)
    edges = np.cumsum(random.integers(100, 900, samples // 100))
    edges = np.concatenate([[0], edges[edges < samples - 100], [samples]])
    jumps = random.uniform(10, 50, len(edges) - 1) * (-1) ** np.arange(len(edges) - 1)
    return np.repeat(200 + jumps / 2, np.diff(edges)) + random.normal(0, 5, samples), edges


def bench_segment(_):
    import ruptures

    watts, truth = steps(10_000)
    penalty = bic_penalty(watts)
    contenders = {
        "hpctune": (lambda: segment(watts)[1:], 9),
        "KernelCPD(linear)": (lambda: ruptures.KernelCPD("linear").fit(watts).predict(pen=penalty), 9),
        "Pelt(l2, jump=1)": (lambda: ruptures.Pelt("l2", jump=1).fit(watts).predict(pen=penalty), 1),
    }
    ours_s = None
    for name, (work, repeats) in contenders.items():
        time_s, edges = timed(work, repeats)
        ours_s = ours_s or time_s
        off = np.abs(np.array(edges[:-1])[:, None] - truth[1:-1])
        print(
            f"{name:18} {time_s:8.4f} s  {time_s / ours_s:7.1f} times  within 3 samples: "
            f"precision {(off.min(axis=1) <= 3).mean():.2f}, recall {(off.min(axis=0) <= 3).mean():.2f}"
        )


def held_out(given):
    """Training data, and a function that joins unseen traces up to a length."""
    data = read_examples([given.set], LogOptions(), print) if given.set else traces.example_set(20)
    fold = make_folds(data, EvaluationOptions(folds=5, trials=15_000, join=2))[0]
    unseen = [example for trial in fold.trials for example in trial]

    def trace(samples):
        joined = join(unseen * (samples // sum(len(example.watts) for example in unseen) + 1))
        spans = [span._replace(end=min(span.end, samples)) for span in joined.spans if span.start < samples]
        return joined.watts[:samples], spans

    return fold.training, trace


def bench_label(given):
    training, trace = held_out(given)
    watts, truth = trace(20_000)
    times_s = {}
    for method, repeats in ("default", 5), ("paper", 2):
        model = PhaseModel.fit(training, TrainOptions(method))
        times_s[method], (spans, _) = timed(
            lambda model=model: model.label_resampled(watts, LabelOptions()), repeats
        )
        print(f"{method:8} {times_s[method]:7.3f} s  {right_samples(truth, spans, True).mean():.1%} right")
    print(f"default is {times_s['paper'] / times_s['default']:.1f} times faster")


def bench_scale(given):
    training, trace = held_out(given)
    model = PhaseModel.fit(training, TrainOptions())
    for name, work, make in (
        ("segment", segment, steps),
        ("label", lambda watts: model.label_resampled(watts, LabelOptions()), trace),
    ):
        for samples in 10_000, 86_400:
            short_s, long_s = (
                timed(
                    lambda watts=watts, work=work: work(watts),
                    3 if len(watts) < 500_000 or work is segment else 1,
                )[0]
                for watts in (make(samples)[0], make(10 * samples)[0])
            )
            print(f"{name:8} {samples:6} samples {short_s:7.3f} s; tenfold: {long_s / short_s:.1f} times")


def command(*arguments, cores=None):
    """Seconds, CPU seconds, and the peak MiB of the largest process."""
    pin = [] if cores is None else ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    started = time.perf_counter()
    # Through a small parent, since a child's peak starts at what its parent held.
    measure = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"
    )
    line = [sys.executable, "-c", measure, *pin, sys.executable, "-m", "hpctune", *map(str, arguments)]
    cpu_s, peak_mib = map(float, subprocess.check_output(line).split())
    return f"{time.perf_counter() - started:6.1f} s  {cpu_s:6.1f} CPU s  {peak_mib:5.0f} MiB"


def bench_day(given):
    import pandas as pd

    training, trace = held_out(given)
    with tempfile.TemporaryDirectory() as folder:
        log, model = Path(folder, "day.csv"), Path(folder, "model")
        time_s = (
            np.arange(DAY_SAMPLES) * training.period_s
        )  # at the model's rate, so that none is averaged away
        pd.DataFrame({"t_s": time_s.round(3), "watts": trace(DAY_SAMPLES)[0].round(2)}).to_csv(
            log, index=False
        )
        save_model(PhaseModel.fit(training, TrainOptions()), model)
        print("no model  ", command("phases", log, "--json"))
        print("with model", command("phases", log, "--json", "--model", model))


def bench_rows(_):
    import pyarrow as pa
    import pyarrow.csv

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "long.csv")
        for rows in 2_500_000, 10_000_000:
            columns = {"t_s": (np.arange(rows) / 10).round(1), "watts": steps(rows)[0].round(1)}
            pyarrow.csv.write_csv(pa.table(columns), log)
            print(f"{rows:10,} rows", command("phases", log, "--json"))


def bench_nodes(given):
    with tempfile.TemporaryDirectory() as folder:
        for nodes in given.nodes // 10, given.nodes:
            run = runs.write_run(Path(folder, str(nodes)), nodes, turns=30, noise_w=3)
            print(f"{nodes:5} nodes, one core  {command('phases', run, cores=1)}")
            print(f"{nodes:5} nodes, all cores {command('phases', run)}")


def main():
    parts = {
        "segment": bench_segment,
        "label": bench_label,
        "scale": bench_scale,
        "day": bench_day,
        "rows": bench_rows,
        "nodes": bench_nodes,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--set", type=Path)
    parser.add_argument("--nodes", type=int, default=1000)
    given = parser.parse_args()
    with threadpool_limits(1):
        parts[given.part](given)


if __name__ == "__main__":
    main()
