"""Runs one model in bbrt and its peers: checks the outputs, then times the calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmarks.feeds import Feed
from benchmarks.padded import without_padding
from benchmarks.runtimes import FIXED_OPENVINO, Model, Settings, open_runtime, sole_shapes
from benchmarks.timing import median_seconds

TOLERANCE = 1e-3
# One rounding that falls the other way moves a value by a whole quantization step.
LOW_PRECISION_TOLERANCE = 5e-2
TIE = 1e-6  # float32 scores this close may come out in either order, depending on how they were summed

Outputs = Sequence[np.ndarray]


@dataclass
class Comparison:
    """Each dictionary is keyed by runtime."""

    seconds: dict[str, float] = field(default_factory=dict)  # per call; a runtime that fails or is not tried is absent
    differences: dict[str, float] = field(default_factory=dict)  # from the reference's outputs
    problems: dict[str, str] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return "bbrt" in self.problems

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over bbrt's. A wrong answer earns none."""
        peers = [seconds for name, seconds in self.seconds.items() if name != "bbrt"]
        return None if self.failed or not peers else min(peers) / self.seconds["bbrt"]

    def share_of(self, floor_seconds: float) -> float | None:
        return None if self.failed or not floor_seconds else floor_seconds / self.seconds["bbrt"]


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest magnitude; infinite if shapes, types or non-float values differ."""
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return math.inf
    if np.array_equal(found, expected):
        return 0.0
    if expected.dtype.kind != "f":
        return math.inf
    largest = float(np.abs(found - expected).max())
    magnitude = float(np.abs(expected).max())
    return largest / magnitude if magnitude and math.isfinite(largest) else math.inf


def _with_ties_settled(found: Outputs, expected: Outputs) -> Outputs:
    """A classifier's labels and scores, with the expected label wherever rounding alone put another class first."""
    labels, scores, expected_labels, expected_scores = *found, *expected
    is_classifier = labels.dtype.kind != "f" and scores.ndim == 2 and labels.shape == scores.shape[:1]
    if not is_classifier or [(each.shape, each.dtype) for each in found] != [(x.shape, x.dtype) for x in expected]:
        return found
    rounded = np.abs(scores - expected_scores).max(axis=1) <= TIE * np.abs(expected_scores).max(axis=1)
    reordered = scores.argmax(axis=1) != expected_scores.argmax(axis=1)
    return [np.where(rounded & reordered, expected_labels, labels), scores]


def largest_difference(found: Outputs, expected: Outputs) -> float:
    """Over the outputs of one call."""
    if len(found) != len(expected):
        return math.inf
    return max(map(difference, _with_ties_settled(found, expected) if len(found) == 2 else found, expected))


def compare(
    model: Model, feeds: Sequence[Feed], peers: Sequence[str], settings: Settings, tolerance: float, seconds: float
) -> Comparison:
    """The first peer that runs the model is the reference for the outputs."""
    if settings.precision != "f32":
        tolerance = max(tolerance, LOW_PRECISION_TOLERANCE)
    comparison = Comparison()
    runs = {}
    expected = None
    for name in (*peers, "bbrt"):
        if name == FIXED_OPENVINO and sole_shapes(feeds) is None:
            continue
        try:
            runner = open_runtime(name, model, settings, feeds)
            found = [list(map(np.asarray, runner.outputs(runner.run(feed)))) for feed in feeds]
        except Exception as error:  # whatever one runtime raises, the others still have figures to give
            comparison.problems[name] = f"{type(error).__name__}: {' '.join(str(error).split())}"
            continue
        if settings.skip_padding and name != "bbrt":
            found = [[without_padding(each, feed) for each in outputs] for outputs, feed in zip(found, feeds)]
        runs[name] = runner.run
        if expected is not None:
            comparison.differences[name] = largest = max(map(largest_difference, found, expected))
            if largest > tolerance:
                comparison.problems[name] = f"mismatch: outputs differ by {largest:.2g}, over {tolerance:g}"
        elif name == "bbrt":
            comparison.problems[name] = "unchecked: no peer runs this model"
        else:
            expected = found
    comparison.seconds = median_seconds(runs, feeds, seconds, settings.threads)
    return comparison
