"""`quantize`: rewrites a model's graph, within a measured error, and gives it to the ordinary compiler."""

from __future__ import annotations

import functools
import math
import numbers
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

from bbrt import loading
from bbrt.compiler.frontend.editing import whole_model
from bbrt.errors import InputError
from bbrt.loading.model import Model
from bbrt.quantizing.calibration import calibrate
from bbrt.quantizing.layers import Kind, find_layers
from bbrt.quantizing.report import Report, cost_of
from bbrt.quantizing.samples import Metric, Samples, relative_error
from bbrt.quantizing.search import Search
from bbrt.quantizing.writing import Writer, with_outputs
from bbrt.terminal import progress


def _check(tolerance: object, metric: object, bits: object) -> None:
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not 0 <= float(tolerance) < math.inf:
        raise InputError(f"tolerance must be a finite number from 0; found {tolerance!r}")
    if metric is not None and not callable(metric):
        raise InputError(f"metric must be a function of what was got and what was expected; found {metric!r}")
    if bits not in (4, 8):
        raise InputError(f"bits must be 8 or 4; found {bits!r}")


def quantize(
    source: Any,
    samples: Iterable[Mapping[str, Any]],
    *,
    tolerance: float = 0.05,
    metric: Metric | None = None,
    bits: int = 8,
    **options: Any,
) -> Model:
    """An ONNX model with as many layers in integers as the tolerance allows. Its `report` says what was done.

    `samples` gives eight feeds or more, and is read once. On each, every float output is within `tolerance` of the
    float model's, as the norm of the difference over the norm of the output, or else by `metric(got, expected)`.
    `bits=4` makes the weights of products 4-bit blocks. The other options are those of `load`.
    """
    _check(tolerance, metric, bits)
    float_options: dict[str, Any] = options | {"precision": "f32"}
    with tempfile.TemporaryFile() as file:
        with progress("bbrt: running the float model on the samples"):
            model = whole_model(source)
            reference = loading.compile(model, **float_options)
            stored = Samples(samples, reference, file, has_metric=metric is not None)
            timed = next(stored.part(held_out=True)).feed
            before = cost_of(reference, timed)
            del reference
        with progress("bbrt: calibrating"):
            layers = find_layers(model.graph)
            obstacles = {layer: layer.obstacle for layer in layers}
            candidates = [layer for layer in layers if not obstacles[layer]]
            probed = [layer for layer in candidates if layer.kind is not Kind.TABLE]
            probe = loading.compile(with_outputs(model, [layer.input for layer in probed]), **float_options)
            writer = Writer(model, candidates, calibrate(probe, probed, stored.part(held_out=False)), bits)
            del probe
        search = Search(
            writer, functools.partial(loading.compile, **options), stored, tolerance, metric or relative_error
        )
        result = search.best(candidates)
    quantized = set(result.quantized)
    result.model.report = Report(
        tolerance,
        result.error,
        result.held_out_error,
        stored.count,
        [layer.name for layer in layers if layer in quantized],
        {layer.name: obstacles[layer] or "it adds too much error" for layer in layers if layer not in quantized},
        before,
        cost_of(result.model, timed),
    )
    return result.model
