"""Runs one model in bbrt and its peers: checks the outputs, then times the calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmarks.feeds import Feed
from benchmarks.runtimes import OPENERS, Model, Settings
from benchmarks.timing import median_seconds

TOLERANCE = 1e-3
# One rounding that falls the other way moves a value by a whole quantization step.
LOW_PRECISION_TOLERANCE = 5e-2


@dataclass
class Comparison:
    """Each dictionary is keyed by runtime."""

    seconds: dict[str, float] = field(default_factory=dict)  # per call; a runtime that fails is absent
    differences: dict[str, float] = field(default_factory=dict)  # from the reference's outputs
    problems: dict[str, str] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return "bbrt" in self.problems

    @property
    def ratio(self) -> float | None:
        """The faster peer's time over bbrt's. A wrong answer earns none."""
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


def _largest_difference(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    return max(map(difference, found, expected)) if len(found) == len(expected) else math.inf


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
        try:
            runner = OPENERS[name](model, settings)
            found = [np.asarray(output) for feed in feeds for output in runner.outputs(runner.run(feed))]
        except Exception as error:  # whatever one runtime raises, the others still have figures to give
            comparison.problems[name] = f"{type(error).__name__}: {' '.join(str(error).split())}"
            continue
        runs[name] = runner.run
        if expected is not None:
            comparison.differences[name] = largest = _largest_difference(found, expected)
            if largest > tolerance:
                comparison.problems[name] = f"mismatch: outputs differ by {largest:.2g}, over {tolerance:g}"
        elif name == "bbrt":
            comparison.problems[name] = "unchecked: no peer runs this model"
        else:
            expected = found
    comparison.seconds = median_seconds(runs, feeds, seconds, settings.threads)
    return comparison
