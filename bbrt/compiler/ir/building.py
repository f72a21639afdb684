"""The graph under construction. Calling a primitive adds a node to it, or folds the call if its inputs are constant."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from bbrt.compiler.ir.dims import Symbol
from bbrt.compiler.ir.graph import Node, Type, Value
from bbrt.compiler.ir.options import Options
from bbrt.errors import ModelError
from bbrt.program import MAX_RANK

MAX_NESTING = 32


class Compilation:
    """What all the graphs of one model share."""

    def __init__(self, options: Options | None = None, example: dict[Symbol, int] | None = None) -> None:
        self.options = options or Options()
        self.memory: dict[Hashable, Any] = {}  # for what is worked out once, such as packed weights
        self.example = example  # for a piece: its inputs' sizes in the run that it is compiled for
        self.has_guessed = False  # so an error may be the guess's, and not the model's
        self.guesses_late = False  # a guard waits for the run, and a check made from its guess may come first


class Builder:
    def __init__(self, compilation: Compilation, outer: Builder | None = None) -> None:
        self.compilation, self.outer = compilation, outer
        self.nodes: list[Node] = []
        self.sources: tuple[str, ...] = outer.sources if outer else ()  # given to each new node
        self.depth: int = outer.depth + 1 if outer else 0  # 0 where the nodes always run, and more inside a body
        # Of the loops around this graph, while their bodies are first built.
        self.counters: tuple[Value, ...] = outer.counters if outer else ()
        self.memory: dict[Hashable, Any] = {}  # what need not be built again in this graph

    @property
    def outermost(self) -> Builder:
        return self.outer.outermost if self.outer else self

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        for value in node.reads:
            value.uses += 1


_builder: ContextVar[Builder] = ContextVar("builder")


def builder() -> Builder:
    return _builder.get()


def options() -> Options:
    return builder().compilation.options


@contextlib.contextmanager
def building(compilation: Compilation | None = None) -> Iterator[Builder]:
    """Starts the main graph of `compilation`, or without one a body of the current graph."""
    if compilation is None:
        outer = builder()
        if outer.depth >= MAX_NESTING:
            raise ModelError(f"bodies are nested over {MAX_NESTING} deep")
        inner = Builder(outer.compilation, outer)
    else:
        inner = Builder(compilation)
    token = _builder.set(inner)
    try:
        yield inner
    finally:
        _builder.reset(token)


def _are_constant(values: Sequence[Value]) -> bool:
    return values[0].constant is not None and all(value.constant is not None for value in values)


class Primitive:
    """An operation of the lowered graph. Call it with values by position and attributes by name."""

    __name__: str

    def __init__(
        self,
        implementation: Callable[..., Any],
        types: Callable[..., Type | list[Type]],
        follows_layout: bool,
        pure: bool,
        final: bool,
    ) -> None:
        functools.update_wrapper(self, implementation)
        self.implementation, self.types = implementation, types
        self.follows_layout, self.pure, self.final = follows_layout, pure, final

    def __repr__(self) -> str:
        return self.__name__

    def __call__(self, *inputs: Value, **attributes: Any) -> Any:
        types = self.types(*inputs, **attributes)
        if self.final:
            if (simpler := self.implementation(*inputs, **attributes)) is not None:
                return simpler
        elif self.pure and inputs and _are_constant(inputs):
            return self.implementation(*inputs, **attributes)
        if isinstance(types, Type):
            return self.record(inputs, [types], attributes)[0]
        return self.record(inputs, types, attributes)

    def record(self, inputs: Sequence[Value], types: Sequence[Type], attributes: dict[str, Any]) -> list[Value]:
        outputs = []
        for type in types:
            if len(type.shape) > MAX_RANK:
                raise ModelError(f"a value of rank {len(type.shape)} is over the limit of {MAX_RANK}")
            outputs.append(Value(type))
        current = builder()
        current.add(Node(self, list(inputs), outputs[:], attributes, current.sources))
        return outputs


def primitive(
    types: Callable[..., Type | list[Type]], *, follows_layout: bool = False, pure: bool = True, final: bool = False
) -> Callable[[Callable[..., Any]], Primitive]:
    """Declares a primitive. `types` takes the same arguments, checks them, and gives the result's type, or a list.

    The decorated function is the implementation, which builds kernels or other primitives once patterns have had their
    turn. A `final` primitive stays to the end: its function runs at once, and returns a simpler result or None.
    `follows_layout` says that inputs and outputs all have one rank, and that only attributes named `axis` and `axes`
    depend on the order of the axes, so a transpose can move across it. What is not `pure` is never folded or merged.
    """
    return lambda implementation: Primitive(implementation, types, follows_layout, pure, final)


def like_first(x: Value, *others: Value, **attributes: Any) -> Type:
    """The type rule of a primitive whose result has the type of its first input."""
    return x.type


def given_types(*inputs: Value, types: Sequence[Type], **attributes: Any) -> list[Type]:
    """The type rule of a primitive whose caller works out its results' types."""
    return list(types)


def made_by(value: Value, op: Primitive) -> Node | None:
    return value.node if value.node is not None and value.node.op is op else None


def each_output(result: Value | Sequence[Value]) -> list[Value]:
    return [result] if isinstance(result, Value) else list(result)
