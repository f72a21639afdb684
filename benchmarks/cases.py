"""Turns an operator family at one of its sizes into a model, a feed and a count of the work."""

import math
import re
from dataclasses import dataclass
from string import Template

import numpy as np
import onnx

from benchmarks.families import CONSTANTS, FAMILIES, Family
from benchmarks.feeds import Feed
from benchmarks.graphs import parse

_DECLARATION = re.compile(r"(\w+)\[(.*?)\] (\w+)")


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    family: Family
    axes: dict[str, int]

    def _size(self, product: str) -> int:
        return math.prod(self.axes.get(factor) or int(factor) for factor in product.split("*"))

    def _values(self, kind: str, shape: list[int], generator: np.random.Generator) -> np.ndarray:
        if kind == "float":
            return generator.standard_normal(shape, dtype=np.float32)
        if kind == "bool":
            return generator.random(shape) < 0.5
        if kind == "int64":  # indices into the axis m, with no repeats while there are enough to go round
            return np.resize(generator.permutation(self.axes["m"]), shape)
        # Seven-bit weights, since ONNX Runtime's sums saturate on CPUs without VNNI.
        low, high = {"uint8": (0, 256), "int8": (-64, 64)}[kind]
        return generator.integers(low, high, shape).astype(kind)

    def _arrays(self, declarations: str, seed: int) -> Feed:
        generator = np.random.default_rng(seed)
        return {
            name: self._values(kind, [self._size(axis) for axis in shape.split(",")], generator)
            for kind, shape, name in _DECLARATION.findall(declarations)
        }

    def _weights(self) -> Feed:
        # Small, so that recurrences do not saturate or turn chaotic.
        arrays = self._arrays(self.family.weights, seed=1)
        return {name: 0.05 * array if array.dtype.kind == "f" else array for name, array in arrays.items()}

    def feed(self) -> Feed:
        return self._arrays(self.family.inputs, seed=0)

    def model(self, open_axes: bool = True) -> onnx.ModelProto:
        def declare(match: re.Match[str]) -> str:
            kind, shape, name = match.groups()
            axes = (axis if open_axes and axis.islower() else str(self._size(axis)) for axis in shape.split(","))
            return f"{kind}[{','.join(axes)}] {name}"

        body = Template(self.family.body).substitute(self.axes)
        used = {name: value for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}
        return parse(_DECLARATION.sub(declare, self.family.inputs), body, used | self._weights(), self.family.opset)

    def work(self) -> tuple[int, int]:
        """The multiply-adds of a product, or else the bytes read and written; the other of the two is 0."""
        outputs = [output.type.tensor_type for output in self.model(open_axes=False).graph.output]
        counts = [math.prod(axis.dim_value for axis in output.shape.dim) for output in outputs]
        if self.family.terms:
            return counts[0] * self._size(self.family.terms), 0
        widths = [onnx.helper.tensor_dtype_to_np_dtype(output.elem_type).itemsize for output in outputs]
        written = sum(count * width for count, width in zip(counts, widths, strict=True))
        read = sum(array.nbytes for array in (self.feed() | self._weights()).values())
        return 0, written + (written if self.family.selects else read)


CASES = [
    Case(f"{family.name}_{size}", group, family, dict(zip(family.sizes.axes, getattr(family.sizes, size), strict=True)))
    for group, families in FAMILIES.items()
    for family in families
    for size in ("small", "large", "awkward")
]
