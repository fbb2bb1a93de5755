"""`hpctune train`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from hpctune.cli import phase_options as shared
from hpctune.cli.options import Json
from hpctune.phases.options import TrainOptions
from hpctune.power_logs.options import LogOptions
from hpctune.protocol.stderr import say


@shared.with_log_flags
def train(
    labelled: shared.Labelled,
    out: Annotated[Path, Option(metavar="FILE", help="Where the model goes.")],
    method: shared.Method = TrainOptions.method,
    dft_samples: shared.DftSamples = TrainOptions.dft_samples,
    seed: shared.Seed = TrainOptions.seed,
    as_json: Json = False,
    *,
    log: LogOptions,
) -> None:
    """Teach a model to name phases, from labelled traces or runs.

    Labelled traces are a table with the columns trace_id, label, t_s and watts. In a run folder, the
    functions that ran are the labels. Use the model with `hpctune phases LOG --model FILE`.
    """
    from collections import Counter

    from hpctune.analysis.phases.examples import read_examples
    from hpctune.model.text import plain
    from hpctune.phases.model import PhaseModel
    from hpctune.phases.training.diagnostics import diagnose_model
    from hpctune.views.console import make_console, print_json
    from hpctune.views.phases.files import check_output, save_model

    options = TrainOptions(method, dft_samples, seed)
    check_output(out, labelled)
    data = read_examples(labelled, log, say)
    with make_console(stderr=True).status("Training"):
        model = PhaseModel.train(data, options)
    save_model(model, out)
    runs = Counter(span.label for example in data.examples for span in example.kernels)
    diagnostics = diagnose_model(model)
    if as_json:
        facts = {"model": out, "method": method, "simulated": data.simulated, "period_s": model.data.period_s}
        facts |= {"traces": len(data.examples), "labels": dict(sorted(runs.items()))}
        print_json(facts | {"held_out": diagnostics.held_out, "notices": diagnostics.notices})
        return
    console, traces = make_console(), "simulated traces" if data.simulated else "traces"
    console.print(
        f"Wrote {plain(out)}: {len(runs)} labels from {len(data.examples):,} "
        f"{traces}, a sample every {model.data.period_s:.3g} s"
    )
    console.print(", ".join(f"{plain(label)} ({runs[label]:,})" for label in model.labels), style="dim")
    if held_out := diagnostics.held_out:
        console.print(
            f"In a quick test on runs left out of training, it named {held_out.accuracy:.0%} of the samples "
            f"correctly, and {held_out.distorted_accuracy:.0%} when their length and power were changed."
        )
    for notice in diagnostics.notices:
        console.print(plain(notice), style="yellow")
