"""Where a run's time goes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from bbrt.program import Program


class Timing(NamedTuple):
    name: str
    source: str
    microseconds: float
    flops: float
    bytes_moved: float

    def row(self, total: float) -> str:
        nanoseconds = max(self.microseconds * 1000, 1)
        return (
            f"{self.microseconds:10.1f} {self.microseconds / total:6.1%} {self.flops / nanoseconds:8.1f} "
            f"{self.bytes_moved / nanoseconds:7.1f}  {self.name}" + (f"  # {self.source}" if self.source else "")
        )


class Profile:
    """Timings by instruction and by kernel. In a loop, time and work add up over the iterations."""

    def __init__(self, program: Program, runs: list[list[list[float]]]) -> None:
        medians = np.median(np.array(runs), axis=0).tolist()
        self.instructions = [
            Timing(line, source, nanoseconds / 1000, flops, moved)
            for line, source, (nanoseconds, flops, moved) in zip(program.listing, program.sources, medians)
        ]
        totals: dict[str, np.ndarray] = {}
        for timing in self.instructions:
            kernel = timing.name.split()[0]
            totals[kernel] = totals.get(kernel, 0) + np.array(timing[2:])
        self.kernels = [Timing(kernel, "", *total.tolist()) for kernel, total in totals.items()]
        self.kernels.sort(key=lambda timing: -timing.microseconds)
        self.microseconds = sum(timing.microseconds for timing in self.kernels)

    def trace_events(self) -> list[dict[str, Any]]:
        """The instructions laid end to end, in the Trace Event format that Perfetto opens as JSON."""
        events, start = [], 0.0
        for timing in self.instructions:
            if timing.microseconds:
                place = {"ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": timing.microseconds}
                details = {"instruction": timing.name, "source": timing.source, "flops": timing.flops}
                events.append({"name": timing.name.split()[0], "cat": "instruction", **place, "args": details})
                start += timing.microseconds
        return events

    def __str__(self) -> str:
        total = self.microseconds or 1
        lines = []
        for title, timings in (("instruction", self.instructions), ("kernel", self.kernels)):
            lines.append(f"{'us':>10} {'share':>6} {'GFLOP/s':>8} {'GB/s':>7}  {title}")
            lines += [timing.row(total) for timing in timings if timing.microseconds]
        return "\n".join([*lines, f"{self.microseconds:10.1f} in all"])
