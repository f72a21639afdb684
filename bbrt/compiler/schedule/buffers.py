"""The memory that views lie in."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from bbrt.compiler.ir.dims import Dim


class Storage(Enum):
    GIVEN = auto()  # a constant, an input, or an output whose size is known before the run
    SCRATCH = auto()
    VARIABLE = auto()  # scratch whose size differs between paths or iterations; each write replaces all of it


class Loan(NamedTuple):
    """While the condition holds, a buffer is the lender's memory."""

    lender: Buffer
    condition: Dim


class Buffer:
    __slots__ = ("alias", "constant", "loan", "size", "stack", "storage")

    def __init__(self, size: Dim = 0, storage: Storage = Storage.SCRATCH, constant: np.ndarray | None = None) -> None:
        self.size, self.storage, self.constant = size, storage, constant  # the size is in bytes
        self.loan: Loan | None = None
        self.alias: Buffer | None = None  # the dead buffer whose place it takes
        self.stack: Buffer | None = None  # the larger buffer that it lies in. Without one it has a region to itself.
