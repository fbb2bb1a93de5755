"""A model as a header and named arrays of numbers, and back."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from hpctune.phases.model import PhaseModel
from hpctune.phases.options import LabelOptions, TrainOptions
from hpctune.phases.paper.recogniser import PaperRecogniser
from hpctune.phases.recognition.recogniser import Recogniser
from hpctune.phases.table import Span
from hpctune.phases.training.examples import Example, ExampleSet
from hpctune.store.phase_model import VERSION, Arrays, Header, StoredTrace


def serialise(model: PhaseModel) -> tuple[Header, Arrays]:
    options, data = model.options, model.data
    header = Header(
        # The paper's model has not changed since version 1, so older releases can still open it.
        version=VERSION if isinstance(model.recogniser, Recogniser) else 1,
        method=options.method,
        dft_samples=options.dft_samples,
        seed=options.seed,
        period_s=data.period_s,
        simulated=data.simulated,
        traces=[
            StoredTrace(
                example.name, example.machine, [(span.end - span.start, span.label) for span in example.spans]
            )
            for example in data.examples
        ],
    )
    watts = np.concatenate([example.watts for example in data.examples])
    return header, _flatten(model.recogniser, "") | {"watts": watts}


def deserialise(header: Header, arrays: Arrays) -> PhaseModel:
    """Raises ValueError unless the parts fit together."""
    try:
        if not all(array.dtype.kind in "if" and np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("an array holds something other than finite numbers")
        data = ExampleSet(_examples(header, arrays["watts"].astype(float)), header.period_s, header.simulated)
        options = TrainOptions(header.method, header.dft_samples, header.seed)
        if not (header.period_s > 0 and data.labels):
            raise ValueError("the traces have no period or no label")
        if header.method == "default" and header.version < VERSION:
            return PhaseModel.fit(data, options)  # Its trees read features that are no longer computed.
        recogniser = _assemble(PaperRecogniser if header.method == "paper" else Recogniser, arrays, "")
        if not recogniser.is_valid(len(data.labels)):
            raise ValueError("a tree or a size is out of range")
        model = PhaseModel(options, data, data.labels, recogniser)
        # Labelling a few samples raises an error if any array has the wrong shape.
        model.label_resampled(data.examples[0].watts[:50], LabelOptions())
    except (LookupError, TypeError) as error:
        raise ValueError("an array is missing or has the wrong shape") from error
    return model


def _examples(header: Header, watts: np.ndarray) -> list[Example]:
    examples, used = [], 0
    for trace in header.traces:
        spans, end = [], 0
        for samples, label in trace.spans:
            spans.append(Span(end, end + samples, label))
            end += samples
        if not spans or min(samples for samples, _ in trace.spans) < 1 or used + end > len(watts):
            raise ValueError("a training trace is cut short")
        examples.append(Example(trace.name, watts[used : used + end], spans, trace.machine))
        used += end
    return examples


def _flatten(value: Any, prefix: str) -> Arrays:
    arrays: Arrays = {}
    for field in fields(value):
        name, member = prefix + field.name, getattr(value, field.name)
        arrays |= _flatten(member, name + ".") if is_dataclass(member) else {name: np.asarray(member)}
    return arrays


def _assemble(kind: Any, arrays: Arrays, prefix: str) -> Any:
    def member(name: str, of_type: Any) -> Any:
        if is_dataclass(of_type):
            return _assemble(of_type, arrays, name + ".")
        return of_type(arrays[name].item()) if of_type in (int, float) else arrays[name]

    return kind(*(member(prefix + field.name, field.type) for field in fields(kind)))
