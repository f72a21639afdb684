"""The graph under construction. Calling a primitive adds a node to it, or folds the call if its inputs are constant."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from bbrt.compiler.ir.dims import Symbol
from bbrt.compiler.ir.graph import Node, Type, Value
from bbrt.compiler.ir.options import Options
from bbrt.errors import ModelError
from bbrt.program import MAX_RANK

MAX_NESTING = 32


@dataclass
class Compilation:
    """What all the graphs of one model share."""

    options: Options = field(default_factory=Options)
    memory: dict[Hashable, Any] = field(default_factory=dict)  # for what is worked out once, such as packed weights
    example: dict[Symbol, int] | None = None  # for a piece: its inputs' sizes in the run that it is compiled for
    has_guessed: bool = False  # so an error may be the guess's, and not the model's
    guesses_late: bool = False  # a guard waits for the run, and a check that was made from its guess may come first


@dataclass
class Builder:
    compilation: Compilation
    nodes: list[Node] = field(default_factory=list)
    sources: tuple[str, ...] = ()  # given to each new node
    outer: Builder | None = None
    depth: int = 0  # 0 where the nodes always run, and more inside a body
    counters: tuple[Value, ...] = ()  # of the loops around this graph, while their bodies are first built
    memory: dict[Hashable, Any] = field(default_factory=dict)  # what need not be built again in this graph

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
        inner = Builder(outer.compilation, [], outer.sources, outer, outer.depth + 1, outer.counters)
    else:
        inner = Builder(compilation)
    token = _builder.set(inner)
    try:
        yield inner
    finally:
        _builder.reset(token)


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
        elif self.pure and inputs and all(value.constant is not None for value in inputs):
            return self.implementation(*inputs, **attributes)
        if isinstance(types, Type):
            return self.record(inputs, [types], attributes)[0]
        return self.record(inputs, types, attributes)

    def record(self, inputs: Sequence[Value], types: Sequence[Type], attributes: dict[str, Any]) -> list[Value]:
        for type in types:
            if len(type.shape) > MAX_RANK:
                raise ModelError(f"a value of rank {len(type.shape)} is over the limit of {MAX_RANK}")
        node = Node(self, list(inputs), [Value(type) for type in types], attributes, builder().sources)
        builder().add(node)
        return list(node.outputs)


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
