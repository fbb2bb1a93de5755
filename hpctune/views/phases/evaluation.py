"""An evaluation in the terminal."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict
from rich.console import Console
from rich.text import Text

from hpctune.model.text import plain
from hpctune.phases.evaluation.scoring import BINS, Score
from hpctune.phases.evaluation.trials import Evaluation

BAR_WIDTH = 20
SHOWN_CONFUSIONS = 5


def as_json(evaluation: Evaluation) -> dict[str, Any]:
    fields = asdict(evaluation)
    return asdict(fields.pop("score")) | fields


def print_evaluation(evaluation: Evaluation, console: Console) -> None:
    score = evaluation.score
    error = "" if score.accuracy_error is None else f" ± {100 * score.accuracy_error:.1f} (standard error)"
    kind = "Simulated samples" if evaluation.simulated else "Samples"
    console.print(
        Text.assemble(
            (f"{kind} named correctly: {score.accuracy:.1%}", "bold"), f"{error}, {evaluation.method} method"
        )
    )
    console.print(
        f"Length-only baseline (a guess from each phase's true length): {evaluation.length_baseline:.1%}"
    )
    console.print(_protocol(evaluation), style="dim")
    console.print()
    _print_charts(score, console)
    console.print()
    for points in score.change_points:
        console.print(
            f"Change points within {points.tolerance_samples:2} samples: "
            f"precision {_percent(points.precision)}, recall {_percent(points.recall)}"
        )
    console.print(f"Called unknown: {score.called_unknown:.1%} of the known labels' samples")
    if score.left_out_called_unknown is not None:
        console.print(f"                {score.left_out_called_unknown:.1%} of those left out of training")
    if score.calibration_error is not None:
        console.print(
            f"Stated confidence is {100 * score.calibration_error:.1f} points off the accuracy, on average"
        )
    if score.confusions:
        console.print()
        console.print("Most confused (share of the first label's samples)", style="bold")
        for confusion in score.confusions[:SHOWN_CONFUSIONS]:
            console.print(
                f"{confusion.share:7.1%}  {plain(confusion.truth)} taken for {plain(confusion.answer)}"
            )


def _protocol(evaluation: Evaluation) -> str:
    protocol = evaluation.protocol
    trials = "whole recordings" if evaluation.continuous else f"trials of up to {protocol.join} joined traces"
    held = (
        f"by {protocol.hold_out}"
        if protocol.hold_out.isalpha()
        else f"by part {protocol.hold_out} of their ids"
    )
    stretched = (
        f", {'cropped or tiled to' if protocol.tile else 'stretched'} {protocol.stretch:g} times"
        if protocol.stretch != 1
        else ""
    )
    return (
        f"{evaluation.score.trials} {trials}{stretched}, on {evaluation.folds} models\n"
        f"{evaluation.traces:,} traces of {evaluation.kernels} labels, held out {held}"
    )


def _print_charts(score: Score, console: Console) -> None:
    block = "#" if console.options.ascii_only else "█"

    def bars(shares: Sequence[float], captions: Sequence[str], colour: str) -> list[Text]:
        return [
            Text.assemble(
                f"{100 * row // BINS:>3}-{f'{100 * (row + 1) // BINS}%':<5}",
                (f"{block * round(share * BAR_WIDTH):<{BAR_WIDTH}}", colour),
                f"{caption:>7}",
            )
            for row, (share, caption) in enumerate(zip(shares, captions, strict=True))
        ]

    tenths = score.accuracy_by_tenth
    left = bars(
        [count / max(score.histogram) for count in score.histogram], list(map(str, score.histogram)), "cyan"
    )
    right = bars([share or 0 for share in tenths], list(map(_percent, tenths)), "green")
    console.print(
        f"{'Trials by share of samples right':<40} Accuracy in each tenth of the trace", style="bold"
    )
    for one, other in zip(left, right, strict=True):
        console.print(one + "    " + other)


def _percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"
