"""Prints results row by row as they arrive, then their geometric means, and JSON on request."""

import json
import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.command import Named
from benchmarks.comparison import Comparison
from benchmarks.machine import Machine
from benchmarks.runtimes import Settings


@dataclass(frozen=True)
class Row:
    name: str
    group: str
    comparison: Comparison
    floor_seconds: float  # 0 where none is known
    work: float  # per call, in billions of what `unit` counts
    unit: str

    @property
    def share(self) -> float | None:
        return self.comparison.share_of(self.floor_seconds)

    @property
    def rate(self) -> float | None:
        return None if self.share is None else self.work / self.comparison.seconds["bbrt"]

    def as_json(self) -> dict[str, Any]:
        comparison = self.comparison
        return {
            "name": self.name,
            "group": self.group,
            "microseconds": {name: 1e6 * seconds for name, seconds in comparison.seconds.items()},
            "ratio": comparison.ratio,
            "floor_microseconds": 1e6 * self.floor_seconds or None,
            "share_of_floor": self.share,
            "rate": self.rate,
            "rate_unit": self.unit if self.work else None,
            # JSON has no infinity.
            "differences": {name: None if math.isinf(size) else size for name, size in comparison.differences.items()},
            "problems": comparison.problems,
        }


def _microseconds(seconds: float) -> str:
    return f"{1e6 * seconds:,.{2 if seconds < 1e-4 else 0}f}"


def _cell(template: str, value: float | None) -> str:
    return "" if value is None else template.format(value)


class Report:
    def __init__(self, items: Sequence[Named], peers: Sequence[str], settings: Settings, as_json: bool) -> None:
        self._runtimes = ["bbrt", *peers]
        self._settings = settings
        self._as_json = as_json
        self._name_width = max(len(item.name) for item in items)
        self._rows: list[Row] = []
        self._machine = machine = Machine.measure(settings.threads)
        self._print(
            f"Microseconds per call on {settings.threads} thread(s) at {settings.precision}. "
            f"Measured peaks: {machine.gflops:.0f} GFLOP/s, {machine.gigabytes_per_second:.1f} GB/s from memory."
        )
        self._print_row("name", [*self._runtimes, "ratio", "floor", "of floor", "rate"])

    def _print(self, line: str) -> None:
        print(line.rstrip(), file=sys.stderr if self._as_json else sys.stdout, flush=True)

    def _print_row(self, name: str, cells: Sequence[str], note: str = "") -> None:
        self._print(f"{name:{self._name_width}} {' '.join(cell.rjust(11) for cell in cells)}  {note}")

    def add(self, item: Named, comparison: Comparison, multiply_adds: float, moved_bytes: float) -> None:
        floor_seconds = self._machine.floor_seconds(multiply_adds, moved_bytes)
        work, unit = (2 * multiply_adds, "GFLOP/s") if multiply_adds else (moved_bytes, "GB/s")
        row = Row(item.name, item.group, comparison, floor_seconds, 1e-9 * work, unit)
        self._rows.append(row)
        times = comparison.seconds
        texts = dict.fromkeys(comparison.problems, "fails") | {name: _microseconds(times[name]) for name in times}
        cells = [texts.get(name, "") for name in self._runtimes]
        cells += [
            _cell("{:.2f}x", comparison.ratio),
            _microseconds(floor_seconds) if floor_seconds else "",
            _cell("{:.0%}", row.share),
            _cell("{:.1f}", row.rate),
        ]
        notes = [unit] if row.rate else []
        # Why a peer fails outright is of little interest, and is left to the JSON.
        notes += [f"{name}: {text}" for name, text in comparison.problems.items() if name == "bbrt" or name in times]
        self._print_row(item.name, cells, "; ".join(notes))

    def finish(self) -> int:
        """Print the summary and return the exit code."""
        groups: dict[str, list[Row]] = {}
        for row in self._rows:
            groups.setdefault(row.group, []).append(row)
        self._print("\nThe fastest peer's time over bbrt's, geometric mean:")
        means = {}
        for group, rows in (groups | {"all": self._rows}).items():
            ratios = {row.name: ratio for row in rows if (ratio := row.comparison.ratio)}
            summary = f"{len(ratios)} of {len(rows)} ran"
            if ratios:
                means[group] = statistics.geometric_mean(ratios.values())
                worst = min(ratios, key=ratios.__getitem__)
                summary = f"{means[group]:6.2f}x  {summary}, worst {ratios[worst]:.2f}x ({worst})"
            self._print(f"{group:12} {summary}")
        if self._as_json:
            results = {"results": [row.as_json() for row in self._rows], "geometric_means": means}
            print(json.dumps({**asdict(self._settings), "machine": asdict(self._machine), **results}, indent=2))
        return int(any(row.comparison.failed for row in self._rows))
