"""Small integer tensors whose elements the compiler follows as formulas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import made_by, primitive
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import BOOL, INT32, INT64
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.steps import cast_steps

MAX_CONTENTS = 64  # elements of a tensor that is followed symbolically


@primitive(lambda *, sizes, shape, element: Type(element, shape))
def symbolic(*, sizes: tuple[Dim, ...], shape: tuple[int, ...], element: int) -> Value:
    """A tensor whose elements are formulas. It costs an instruction only if it is used as data."""
    return cast_steps(kernel("movement.sizes", Type(INT64, shape), sizes=sizes), element)


def tensor_of(sizes: Any, element: int = INT64) -> Value:
    """The tensor that holds a size, a list of sizes or an object array of them."""
    array = np.asarray(sizes, dtype=object)
    flat = tuple(dims.resolve(size) for size in array.flat)
    if all(isinstance(size, int) for size in flat):
        wrapped: list[Any] = [(size + 2**63) % 2**64 - 2**63 for size in flat]
        return constant(np.array(wrapped, np.int64).reshape(array.shape), element)
    return symbolic(sizes=flat, shape=array.shape, element=element)


def contents_of(value: Value) -> np.ndarray | None:
    """A small integer or bool tensor's elements as an object array of sizes, if they are known as formulas."""
    if node := made_by(value, symbolic):
        sizes = [dims.resolve(size) for size in node.attributes["sizes"]]
        return np.array(sizes, dtype=object).reshape(node.attributes["shape"])
    if value.constant is not None and value.element in (INT64, INT32, BOOL) and value.constant.size <= MAX_CONTENTS:
        return value.constant.astype(np.int64).astype(object)
    return None


def symbolic_contents(values: Sequence[Value]) -> list[np.ndarray] | None:
    """The contents of all the values, if each is known and they are not all constant."""
    if not any(made_by(value, symbolic) for value in values):
        return None
    known = [contents for value in values if (contents := contents_of(value)) is not None]
    return known if len(known) == len(values) else None
