"""The files of the phase commands: tables, pictures and models."""

import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from hpctune.model.errors import HpctuneError
from hpctune.model.text import as_cell, plain
from hpctune.phases.job import JobPhases
from hpctune.phases.model import PhaseModel
from hpctune.phases.serialisation import deserialise, serialise
from hpctune.phases.table import Phase
from hpctune.store import phase_model
from hpctune.store.atomic import write_whole
from hpctune.views.phases.terminal import MAX_ROWS, as_json, label_colours, plural, title

if TYPE_CHECKING:
    import pandas as pd

EXPORT_SUFFIXES = (".csv", ".json", ".parquet")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_suffix(path: Path, suffixes: tuple[str, ...]) -> str:
    if path.suffix.lower() not in suffixes:
        raise HpctuneError(f"cannot tell the format of {path}: end its name with {' or '.join(suffixes)}.")
    return path.suffix.lower()


def check_output(path: Path, inputs: Sequence[Path]) -> None:
    """Refuse, before any work is done, a place that cannot be written or that holds an input."""
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise HpctuneError(f"cannot write {path}: give a file's name, in a folder that exists.")
    if os.path.exists(path) and any(os.path.exists(source) and path.samefile(source) for source in inputs):
        raise HpctuneError(f"{path} is also an input, and would be overwritten: choose another name.")


def save_model(model: PhaseModel, path: Path) -> None:
    phase_model.write(path, *serialise(model))


def load_model(path: Path) -> PhaseModel:
    try:
        return deserialise(*phase_model.read(path))
    except ValueError as error:
        raise phase_model.not_a_model(path) from error


def as_frame(job: JobPhases) -> "pd.DataFrame":
    import pandas as pd  # It takes half a second to import.

    frame = pd.DataFrame(map(msgspec.structs.astuple, job.phases), columns=list(Phase.__struct_fields__))
    guesses = frame.pop("guess").astype("string")
    kinds = {name: str if name in ("node", "label") else float for name in frame.columns}
    return frame.astype(kinds).assign(simulated=job.simulated, guess=guesses)


def export(job: JobPhases, path: Path) -> None:
    suffix = check_suffix(path, EXPORT_SUFFIXES)
    if suffix == ".json":
        contents = msgspec.json.format(msgspec.json.encode(as_json(job))) + b"\n"
    elif suffix == ".parquet":
        contents = as_frame(job).to_parquet(index=False)
    else:
        frame = as_frame(job)
        for name in ("node", "label", "guess"):
            frame[name] = frame[name].map({text: as_cell(text) for text in frame[name].dropna().unique()})
        contents = frame.to_csv(index=False).encode()
    write_whole(path, contents)


def plot(job: JobPhases, path: Path) -> None:
    """The typical node's power, with a band of colour for each phase."""
    from matplotlib.figure import Figure  # It takes half a second to import.

    suffix = check_suffix(path, PLOT_SUFFIXES)
    figure = Figure(figsize=(11, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    heading = title(job)
    if node := job.typical:
        colours, end_s = label_colours(job), node.phases[-1].end_s
        bands = {}
        for label in dict.fromkeys(phase.label for phase in node.phases):
            stretches = [(phase.start_s, phase.duration_s) for phase in node.phases if phase.label == label]
            bands[plain(label)[:40]] = axes.broken_barh(
                stretches, (0, 1), transform=axes.get_xaxis_transform(), facecolor=colours[label], alpha=0.4
            )
        axes.stairs(node.curve_w, [*node.curve_s, end_s], baseline=None, color="black", linewidth=0.8)
        axes.set_xlim(0, end_s)
        legend = figure.legend(
            list(bands.values())[:MAX_ROWS], list(bands)[:MAX_ROWS], loc="outside right upper"
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        if len(job.nodes) > 1:
            heading += f": {plain(node.summary.node)}, the typical one of {len(job.nodes):,} {plural(job)}"
    axes.set_title(heading, parse_math=False)
    axes.set(xlabel="time (s)", ylabel="simulated power (W)" if job.simulated else "power (W)")
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The font may lack a letter.
        figure.savefig(picture, format=suffix.removeprefix("."))
    write_whole(path, picture.getvalue())
