"""Graphs of nodes and values. Before lowering a node is an ONNX operator; afterwards it is a primitive."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.program import ELEMENT_NAMES, dtype_of

Shape = tuple[Dim, ...]
UNKNOWN = -1  # the element type of a value that is not lowered yet, or cannot be


class Type(NamedTuple):
    element: int
    shape: Sequence[Dim]
    container: Any = None  # for an object (a sequence, map or optional), its type as plain data

    def __repr__(self) -> str:
        name = "?" if self.element == UNKNOWN else ELEMENT_NAMES[self.element]
        return f"{name}[{', '.join(map(str, self.shape))}]"


_UNTYPED = Type(UNKNOWN, ())


class Arithmetic(NamedTuple):
    """What Python's operators on values build. primitives/elementwise.py supplies it."""

    add: Callable[..., Value]
    subtract: Callable[..., Value]
    multiply: Callable[..., Value]
    divide: Callable[..., Value]
    negative: Callable[..., Value]


class Value:
    """A tensor or object: a node's output, a graph's input, or a constant, which belongs to no graph."""

    __slots__ = ("_epoch", "_shape", "constant", "container", "element", "is_lazy", "name", "node", "uses")
    __array_ufunc__ = None
    arithmetic: ClassVar[Arithmetic]

    def __init__(self, type: Type | None = None, name: str = "", constant: np.ndarray | None = None) -> None:
        self.element, shape, self.container = type or _UNTYPED
        self._shape, self._epoch = tuple(shape), -1
        self.name, self.constant = name, constant
        self.node: Node | None = None
        self.is_lazy = False  # a constant that is still a node, as `building.Lazy` describes
        self.uses = 0  # by nodes and as a graph's output; kept current while `rewrite` runs

    @property
    def shape(self) -> Shape:
        if self._epoch != Symbol.epoch:
            self._epoch = Symbol.epoch
            self._shape = tuple(map(dims.resolve, self._shape))
        return self._shape

    @property
    def is_fixed(self) -> bool:
        """Whether the compiler has its elements, or can work them out."""
        return self.constant is not None or self.is_lazy

    @property
    def rank(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def type(self) -> Type:
        return Type(self.element, self.shape, self.container)

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.element)

    def __repr__(self) -> str:
        return repr(self.type)

    def __neg__(self) -> Value:
        return self.arithmetic.negative(self)

    def __add__(self, other: Value | float) -> Value:
        return self.arithmetic.add(self, other)

    def __radd__(self, other: float) -> Value:
        return self.arithmetic.add(other, self)

    def __sub__(self, other: Value | float) -> Value:
        return self.arithmetic.subtract(self, other)

    def __rsub__(self, other: float) -> Value:
        return self.arithmetic.subtract(other, self)

    def __mul__(self, other: Value | float) -> Value:
        return self.arithmetic.multiply(self, other)

    def __rmul__(self, other: float) -> Value:
        return self.arithmetic.multiply(other, self)

    def __truediv__(self, other: Value | float) -> Value:
        return self.arithmetic.divide(self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.arithmetic.divide(other, self)


class Node:
    __slots__ = ("attributes", "bodies", "inputs", "op", "outputs", "sources")

    def __init__(
        self, op: Any, inputs: list[Value], outputs: list[Value], attributes: dict[str, Any], sources: tuple[str, ...]
    ) -> None:
        self.op = op  # an `Operation` before lowering, a `Primitive` after
        self.inputs = inputs  # before lowering, None stands for an optional input that is left out
        self.outputs = outputs
        self.attributes = attributes  # no graph is put in or taken out later
        self.sources = sources  # the model's nodes that this one came from
        self.bodies: tuple[Graph, ...] = ()
        for attribute in attributes.values():
            if isinstance(attribute, Graph):
                self.bodies += (attribute,)
        for value in outputs:
            value.node = self

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op}{self.inputs}"

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def reads(self) -> list[Value]:
        """Its inputs, and the values that its bodies capture."""
        values = [*filter(None, self.inputs)]
        for body in self.bodies:
            values += [outer for outer, _ in body.captures]
        return values


class Operation(NamedTuple):
    """An ONNX operator, or a model's own function."""

    domain: str
    name: str
    opset: int
    overload: str = ""

    def __str__(self) -> str:
        return f"{self.domain}.{self.name}" if self.domain else self.name


class Graph:
    def __init__(
        self,
        inputs: list[Value],
        nodes: list[Node],
        outputs: list[Value],
        captures: list[tuple[Value, Value]] | None = None,
    ) -> None:
        self.inputs = inputs
        self.nodes = nodes  # each after the nodes that it reads
        self.outputs = outputs
        self.captures = [] if captures is None else captures  # an outer value, and its parameter in here
        # Before lowering, what the file says of a body's inputs and outputs: the element type, and any sizes.
        self.declared: dict[Value, tuple[int, list[int | str | None] | None]] = {}

    def scalar_shape(self, value: Value) -> tuple[int, ...]:
        """How a Loop gives its body the counter or the condition: with one axis, if it is declared so."""
        return (1,) if self.declared.get(value, (0, None))[1] else ()

    def graphs(self) -> Iterator[Graph]:
        """Its bodies at any depth, innermost first, and then itself."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.graphs()
        yield self

    def __repr__(self) -> str:
        names: dict[Value, str] = {}

        def listed(values: list[Value]) -> str:
            return ", ".join(f"{names.setdefault(value, f'%{len(names)}')}: {value}" for value in values)

        lines = [f"graph({listed(self.inputs + [inner for _, inner in self.captures])})"]
        for node in self.nodes:
            attributes = {name: value for name, value in node.attributes.items() if not isinstance(value, Graph)}
            arguments = listed(node.reads)
            lines.append(f"  {listed(node.outputs)} = {node.op}({arguments}) {attributes or ''}")
            lines += [f"    {line}" for body in node.bodies for line in repr(body).splitlines()]
        return "\n".join([*lines, f"  return {listed(self.outputs)}"])
