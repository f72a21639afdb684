"""What a caller can ask of the compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple


class Options(NamedTuple):
    shapes: Mapping[str, Sequence[int | str | None]] = MappingProxyType({})
    precision: str = "f32"
    seed: int | None = None  # every call draws the same numbers
    sequence_seed: int | None = None  # starts a sequence, for the random operators that have no seed of their own
    optimize: bool = True
    skip_padding: bool = False  # outputs are zeros where the attention mask is 0
    fed: frozenset[str] = frozenset()  # optional inputs that must not be compiled as constants
