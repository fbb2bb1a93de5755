"""`hpctune evaluate`"""

from typing import Annotated

from typer import Option

from hpctune.cli import phase_options as shared
from hpctune.cli.options import Json
from hpctune.phases.options import EvaluationOptions, LabelOptions, TrainOptions
from hpctune.power_logs.options import LogOptions
from hpctune.protocol.stderr import say


@shared.with_log_flags
def evaluate(
    labelled: shared.Labelled,
    method: shared.Method = TrainOptions.method,
    trials: Annotated[
        int | None,
        Option(metavar="N", help="The number of trials. By default one for each trace, up to 300."),
    ] = EvaluationOptions.trials,
    join: Annotated[int, Option(metavar="N", help="Traces in each trial.")] = EvaluationOptions.join,
    folds: Annotated[
        int | None,
        Option(
            metavar="N",
            help="How many models to train, each on part of the traces. By default 10, or 5 for a small set. "
            "0 trains one for every trial.",
        ),
    ] = EvaluationOptions.folds,
    hold_out: Annotated[
        str,
        Option(
            metavar="trace|recording|N,N...",
            help="Which traces stay together, in training or in the test. 'recording' groups ids that "
            "agree up to their last slash, and 1,4 those that agree in their first and fourth parts.",
        ),
    ] = EvaluationOptions.hold_out,
    leave_out: Annotated[
        list[str] | None,
        Option(
            metavar="LABEL",
            help="Do not train on this label, to see if it is called `unknown`. May be repeated.",
        ),
    ] = None,
    stretch: Annotated[
        float, Option(metavar="FACTOR", help="Multiply the length of the tested phases by this.")
    ] = EvaluationOptions.stretch,
    tile: Annotated[
        bool,
        Option("--tile", help="Make --stretch crop or repeat the middle of a phase, and not rescale it."),
    ] = EvaluationOptions.tile,
    seed: shared.Seed = EvaluationOptions.seed,
    as_json: Json = False,
    unknown: shared.Unknown = True,
    dft_samples: shared.DftSamples = TrainOptions.dft_samples,
    detector: shared.Detector = None,
    adjacent_only: shared.AdjacentOnly = False,
    *,
    log: LogOptions,
) -> None:
    """Measure how well a model would name the phases of new traces.

    It trains on some of the labelled traces. Each trial joins a few of the others end to end, and counts the
    samples that get the right name. Run folders, and recordings with a session_id, are scored as they are.
    """
    from rich.progress import Progress

    from hpctune.analysis.phases.examples import read_examples
    from hpctune.phases.evaluation import trials as evaluation
    from hpctune.views.console import make_console, print_json
    from hpctune.views.phases import evaluation as view

    training, labelling = (
        TrainOptions(method, dft_samples, seed),
        LabelOptions(detector, adjacent_only, unknown),
    )
    protocol = EvaluationOptions(trials, join, folds, hold_out, tuple(leave_out or ()), stretch, seed, tile)
    data = read_examples(labelled, log, say)
    errors = make_console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Training and testing")
        result = evaluation.evaluate(
            data,
            training,
            labelling,
            protocol,
            lambda done, total: progress.update(task, completed=done, total=total),
        )
    if as_json:
        print_json(view.as_json(result))
    else:
        view.print_evaluation(result, make_console())
