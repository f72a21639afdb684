"""What `bbrt.quantize` did, and what it cost."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from bbrt.loading.model import Model
from bbrt.terminal import printable

TIMED_RUNS = 3


class Cost(NamedTuple):
    weight_bytes: int
    seconds: float  # of a call on one sample


def cost_of(model: Model, feed: Any) -> Cost:
    times = []
    for _ in range(TIMED_RUNS):
        start = time.perf_counter()
        model.run(feed)
        times.append(time.perf_counter() - start)
    return Cost(sum(constant.nbytes for constant in model.program.constants), min(times))


@dataclass(frozen=True)
class Report:
    tolerance: float
    error: float  # of the worst output of the worst sample
    held_out_error: float  # the same, among the samples that were not calibrated on
    samples: int
    quantized: list[str]
    kept: dict[str, str]  # why each layer that stayed in float did
    before: Cost
    after: Cost

    def __str__(self) -> str:
        lines = [
            f"error    {self.error:.3g} at worst on {self.samples} samples, and {self.held_out_error:.3g} on those "
            f"held out; the tolerance is {self.tolerance:g}",
            f"weights  {self.before.weight_bytes:,} -> {self.after.weight_bytes:,} bytes",
            f"time     {self.before.seconds * 1e3:.3g} -> {self.after.seconds * 1e3:.3g} ms for one sample",
            f"layers   {len(self.quantized)} quantised, {len(self.kept)} in float",
            *(f"  {name}: {reason}" for name, reason in self.kept.items()),
        ]
        return "\n".join(map(printable, lines))
