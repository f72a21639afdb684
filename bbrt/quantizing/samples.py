"""The samples and the float model's answers to them, kept in a temporary file, and the error against those."""

from __future__ import annotations

import math
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from bbrt.errors import InputError, RunError
from bbrt.loading.model import Model

MIN_SAMPLES = 8
HELD_OUT_EVERY = 4  # so that the fewest samples still leave two to measure on
Metric = Callable[[np.ndarray, np.ndarray], float]


class Sample(NamedTuple):
    feed: Any
    expected: dict[str, np.ndarray]  # the outputs that are measured


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    """The norm of the difference over the norm of the output. What is not finite, as in masked scores, must match."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    if got.shape != expected.shape or not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return math.inf
    difference, size = (math.sqrt(np.square(each).sum()) for each in (got[finite] - expected[finite], expected[finite]))
    if size == 0:
        return 0.0 if difference == 0 else math.inf
    return difference / size


def error_of(results: Mapping[str, Any], sample: Sample, metric: Metric) -> float:
    """That of the worst output."""
    errors = [float(metric(results[name], expected)) for name, expected in sample.expected.items()]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def _measured(results: dict[str, Any], has_metric: bool) -> dict[str, np.ndarray]:
    floats = {
        name: each for name, each in results.items() if isinstance(each, np.ndarray) and "float" in each.dtype.name
    }
    if not floats and not has_metric:
        raise InputError("the model has no float output to measure; give a metric, which then gets each output")
    return floats or results


class Samples:
    """Reads the feeds once. One sample at a time is in memory."""

    def __init__(self, feeds: Iterable[Any], reference: Model, file: IO[bytes], has_metric: bool) -> None:
        if isinstance(feeds, Mapping | str | bytes) or not isinstance(feeds, Iterable):
            raise InputError(f"samples must be a list or generator of feeds; found a {type(feeds).__name__}")
        self._file, self.count = file, 0
        for feed in feeds:
            try:
                results = reference.run(feed)
            except (InputError, RunError) as error:
                raise InputError(f"sample {self.count} does not fit the model: {error}") from None
            if isinstance(feed, Mapping):
                feed = dict(feed)
                for name, value in feed.items():
                    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isnan(value).any():
                        raise InputError(f"sample {self.count} has a NaN in {name!r}")
            file.seek(0, os.SEEK_END)
            pickle.dump(Sample(feed, _measured(results, has_metric)), file)
            self.count += 1
        if self.count < MIN_SAMPLES:
            raise InputError(f"quantize needs at least {MIN_SAMPLES} samples; found {self.count}")

    def part(self, held_out: bool) -> Iterator[Sample]:
        """Those that are held out, or those to calibrate on."""
        position = 0
        for number in range(1, self.count + 1):
            self._file.seek(position)
            sample, position = pickle.load(self._file), self._file.tell()
            if (number % HELD_OUT_EVERY == 0) == held_out:
                yield sample
