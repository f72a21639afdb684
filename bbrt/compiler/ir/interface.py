"""A program's inputs and outputs, as the front end declares them and the schedule emits them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.graph import Shape, Value


class Interface:
    def __init__(self, output_names: list[str], metadata: dict[str, str], declared: dict[str, Any]) -> None:
        self.output_names, self.metadata, self.declared = output_names, metadata, declared
        self.frozen: Collection[str] = ()
        self.arguments: list[Value] = []  # what stands for each input of the model's graph
        self.inputs: list[Value] = []  # those that a run is given, the optional ones last
        self.axes: dict[Value, Shape] = {}  # their shapes before any unification
        self.defaults: dict[Value, np.ndarray] = {}
        self.unranked: list[Value] = []  # the inputs of undeclared rank, which stand here as scalars


def public_shape(shape: Iterable[Dim]) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else dims.describe(size) for size in shape)
