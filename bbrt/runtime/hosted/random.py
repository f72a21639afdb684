"""Where a run stands in the sequence that a seed starts."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

__all__ = ["key_offset"]

GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: its multiples keep the sequences of nearby seeds apart


def key_offset(*, runs: Iterator[int]) -> tuple[np.int64]:
    """What this run adds to each seeded key. It is zero for the first."""
    return (np.int64((next(runs) * GOLDEN + 2**63) % 2**64 - 2**63),)
