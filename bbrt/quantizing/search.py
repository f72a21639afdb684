"""Chooses the layers that stay in float."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from bbrt.errors import InputError
from bbrt.loading.model import Model
from bbrt.quantizing.layers import Layer
from bbrt.quantizing.samples import Metric, Sample, Samples, error_of, relative_error
from bbrt.quantizing.writing import Writer, switch_of
from bbrt.terminal import progress

HEADROOM = 0.9  # of the tolerance is spent on the samples, since some other input will be worse than their worst
RANKING_SAMPLES = 2  # each costs a run for every layer


class Result(NamedTuple):
    model: Model
    quantized: Sequence[Layer]
    error: float  # the worst of any sample
    held_out_error: float


@dataclass
class Search:
    writer: Writer
    compile: Callable[[onnx.ModelProto], Model]
    samples: Samples
    tolerance: float
    metric: Metric

    def best(self, layers: Sequence[Layer]) -> Result:
        """Bisects for how many layers can be quantised, taking the most harmless first."""
        if result := self._attempt(layers):
            return result
        ranked, passing, failing = self._by_harm(layers), 0, len(layers)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if found := self._attempt(ranked[:middle]):
                result, passing = found, middle
            else:
                failing = middle
        if result := result or self._attempt([]):
            return result
        raise InputError(
            f"the error is over {self.tolerance} with no layer quantised: the metric must give 0 for equal outputs, "
            "a random model needs a seed, and `precision` must be fine enough"
        )

    def _attempt(self, layers: Sequence[Layer]) -> Result | None:
        limit, worst = self.tolerance * (HEADROOM if layers else 1), {True: 0.0, False: 0.0}
        with progress(f"bbrt: measuring the error with {len(layers)} layers quantised"):
            model = self.compile(self.writer.with_quantized(layers))
            for held_out in worst:
                for sample in self.samples.part(held_out):
                    worst[held_out] = max(worst[held_out], error_of(model.run(sample.feed), sample, self.metric))
                    if worst[held_out] > limit:
                        return None
        return Result(model, layers, max(worst.values()), worst[True])

    def _by_harm(self, layers: Sequence[Layer]) -> list[Layer]:
        """By the error of the outputs when each alone is quantised."""
        if len(layers) < 2:
            return list(layers)
        with progress(f"bbrt: finding which of {len(layers)} layers hurt"):
            model = self.compile(self.writer.with_switches())
            samples = list(itertools.islice(self.samples.part(held_out=True), RANKING_SAMPLES))

            def harm(layer: Layer) -> float:
                switches = {switch_of(each): np.array(each is layer) for each in layers}
                return sum(self._harm(model.run({**sample.feed, **switches}), sample) for sample in samples)

            return sorted(layers, key=harm)

    def _harm(self, results: dict[str, np.ndarray], sample: Sample) -> float:
        """A metric such as agreement of classes gives 0 for most layers, so the usual measure ranks where it can."""
        are_floats = all(np.asarray(each).dtype.kind == "f" for each in sample.expected.values())
        return error_of(results, sample, relative_error if are_floats else self.metric)
