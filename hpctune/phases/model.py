"""A phase model of either method, with what it was trained on."""

from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from hpctune.phases.options import LabelOptions, TrainOptions
from hpctune.phases.paper.recogniser import PaperRecogniser
from hpctune.phases.recognition.recogniser import Recogniser
from hpctune.phases.series import Floats, Indices, PowerTrace
from hpctune.phases.table import Span
from hpctune.phases.training.examples import ExampleSet

# A meter this much slower than the model's sees another ripple, so the model is retrained at its rate.
RETRAIN_RATIO = 1.5
# The default method gains nothing from more samples in a typical run, so longer runs are averaged down.
MAX_USUAL_KERNEL_SAMPLES = 1000


@dataclass(frozen=True)
class PhaseModel:
    options: TrainOptions
    data: ExampleSet
    labels: list[str]
    recogniser: Recogniser | PaperRecogniser

    @classmethod
    def train(cls, data: ExampleSet, options: TrainOptions) -> "PhaseModel":
        return cls.fit(cls.downsampled(data, options), options)

    @staticmethod
    def downsampled(data: ExampleSet, options: TrainOptions) -> ExampleSet:
        """The data at the rate that the method will read it at."""
        usual = np.median([span.end - span.start for example in data.examples for span in example.kernels])
        if options.method == "paper" or usual < 2 * MAX_USUAL_KERNEL_SAMPLES:
            return data
        return data.at_period(data.period_s * int(usual // MAX_USUAL_KERNEL_SAMPLES))

    @classmethod
    def fit(cls, data: ExampleSet, options: TrainOptions) -> "PhaseModel":
        """Train at exactly the data's rate."""
        if options.method == "paper":
            return cls(options, data, data.labels, PaperRecogniser.train(data.examples, data.labels, options))
        # Importing scikit-learn takes seconds, and only training needs it.
        from hpctune.phases.training.fitting import train_recogniser

        with threadpool_limits(1):  # The matrices are small, so more threads would only wait for each other.
            return cls(options, data, data.labels, train_recogniser(data.examples, data.labels, options.seed))

    def adapted(self, period_s: float, method: str | None = None) -> "PhaseModel":
        """This model, or one trained on its traces for a much slower meter or the other method."""
        options = replace(self.options, method=method or self.options.method)
        if period_s >= RETRAIN_RATIO * self.data.period_s:
            return PhaseModel.train(self.data.at_period(period_s), options)
        return self if options == self.options else PhaseModel.train(self.data, options)

    def label(self, series: PowerTrace, options: LabelOptions) -> list[Span]:
        """Spans of the series' own samples, whatever their rate."""
        watts, sample = series.resample(self.data.period_s)
        spans, _ = self.label_resampled(watts, options)
        edge = np.concatenate([[0], sample[1:], [len(series)]])
        return [span._replace(start=int(edge[span.start]), end=int(edge[span.end])) for span in spans]

    def label_resampled(self, watts: Floats, options: LabelOptions) -> tuple[list[Span], Indices]:
        """Spans of a trace at the model's rate, and the method's change points with both ends."""
        options.check_fits(self.options.method)
        return self.recogniser.label(watts, self.labels, options)
