"""Declared types, such as `f32["n", 8]`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from bbrt.compiler.ir.elements import element_of
from bbrt.compiler.ir.graph import Value
from bbrt.program import ELEMENT_NAMES, dtype_of
from bbrt.tracing.errors import TraceError


@dataclass(frozen=True)
class Spec:
    """An element type and a shape. Axes of one name have one size, and None is an open size with no name."""

    element: int
    shape: tuple[int | str | None, ...]
    weak: bool = False  # a Python number, which takes the type of the arrays beside it

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.element)

    @property
    def proto(self) -> onnx.TypeProto:
        return onnx.helper.make_tensor_type_proto(self.element, self.shape)

    def __repr__(self) -> str:
        return f"{ELEMENT_NAMES[self.element]}[{', '.join(map(repr, self.shape))}]"


@dataclass(frozen=True)
class Element:
    dtype: np.dtype  # NumPy looks for this attribute, so `x.astype(f32)` works

    def __repr__(self) -> str:
        return f"{self.dtype} without a shape"

    def __getitem__(self, sizes: Any) -> Spec:
        sizes = sizes if isinstance(sizes, tuple) else (sizes,)
        shape = tuple(int(size) if isinstance(size, np.integer) else size for size in sizes)
        for size in shape:
            if not (size is None or (isinstance(size, str) and size) or (type(size) is int and size >= 0)):
                raise TraceError(f"a size is an int from 0 up, a name or None; found {size!r}")
        return Spec(element_of(self.dtype), shape)


def spec_of(example: Any) -> Spec:
    """The type that a declaration or an example value stands for."""
    if isinstance(example, Spec):
        return example
    if isinstance(example, np.ndarray | np.generic | bool | int | float):
        array = np.asarray(example)
        return Spec(element_of(array.dtype), array.shape, type(example) in (int, float))
    raise TraceError(f'expected a type such as bbrt.f32["n", 8] or bbrt.f32[()], or an array; found {example!r}')


def fixed_spec(value: Value) -> Spec:
    """A value's type with its open sizes left unnamed."""
    return Spec(value.element, tuple(size if isinstance(size, int) else None for size in value.shape))


f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64, boolean = (
    Element(np.dtype(code)) for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?")
)
