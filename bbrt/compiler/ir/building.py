"""The graph under construction. Calling a primitive adds a node to it, or folds the call if its inputs are constant."""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from bbrt.compiler.ir.dims import Formula, Symbol
from bbrt.compiler.ir.graph import Node, Type, Value
from bbrt.compiler.ir.options import Options
from bbrt.errors import ModelError
from bbrt.program import MAX_RANK

MAX_NESTING = 32
_is_lazy = operator.attrgetter("is_lazy")
Result = TypeVar("Result")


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


def remembered(function: Callable[..., Result], *arguments: Hashable) -> Result:
    """Calls `function` once for a model. Any values that it gives must belong to no graph."""
    memory, key = builder().compilation.memory, (function, *arguments)
    if key not in memory:
        memory[key] = function(*arguments)
    return memory[key]  # type: ignore[no-any-return]


class Lazy(enum.Enum):
    """What a primitive does about lazy values: constants that are not folded yet, so that rules can match their nodes.

    Like any constant, one belongs to no graph, so bodies use it as it is.
    """

    EVALUATES = enum.auto()  # it is given their constants
    MAKES = enum.auto()  # its operands are fixed, and its result is lazy
    VIEWS = enum.auto()  # its result is lazy if its operands are, and its attributes have no formulas
    READS = enum.auto()  # it keeps lazy operands for the rules, unless it can be folded


def _evaluate(value: Value) -> Value:
    node = value.node
    assert node is not None
    return node.op.implementation(*map(evaluated, node.inputs), **node.attributes)  # type: ignore[no-any-return]


def evaluated(value: Value) -> Value:
    """A lazy value as a constant, and any other as it is."""
    return remembered(_evaluate, value) if value.is_lazy else value


def _lazy_value(op: Primitive, inputs: tuple[Value, ...], attributes: tuple[tuple[str, Hashable], ...]) -> Value:
    type = op.types(*inputs, **dict(attributes))
    assert isinstance(type, Type)
    value = Node(op, list(inputs), [Value(type)], dict(attributes), ()).output
    value.is_lazy = True
    return value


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
        lazy: Lazy,
    ) -> None:
        functools.update_wrapper(self, implementation)
        self.implementation, self.types = implementation, types
        self.follows_layout, self.pure, self.final, self.lazy = follows_layout, pure, final, lazy
        self._makes_lazy = lazy is Lazy.MAKES  # an enum's members are slow to look up

    def __repr__(self) -> str:
        return self.__name__

    def __call__(self, *inputs: Value, **attributes: Any) -> Any:
        types = self.types(*inputs, **attributes)
        if self._makes_lazy or any(map(_is_lazy, inputs)):
            if self._stays_lazy(inputs, types, attributes):
                simpler = self.implementation(*inputs, **attributes) if self.final else None
                return simpler or remembered(_lazy_value, self, inputs, tuple(attributes.items()))
            if not self._keeps_lazy_operands(inputs):
                inputs = tuple(map(evaluated, inputs))
        if self.final:
            if (simpler := self.implementation(*inputs, **attributes)) is not None:
                return simpler
        elif self.pure and inputs and _are_constant(inputs):
            return self.implementation(*inputs, **attributes)
        if isinstance(types, Type):
            return self.record(inputs, [types], attributes)[0]
        return self.record(inputs, types, attributes)

    def _stays_lazy(self, inputs: Sequence[Value], type: Type | list[Type], attributes: dict[str, Any]) -> bool:
        if self.lazy is not Lazy.VIEWS or not isinstance(type, Type):
            return self.lazy is Lazy.MAKES
        has_formulas = any(isinstance(each, Formula) for each in (*type.shape, *attributes.values()))
        return all(value.is_lazy for value in inputs) and not has_formulas and 0 not in type.shape

    def _keeps_lazy_operands(self, inputs: Sequence[Value]) -> bool:
        if self.lazy is Lazy.VIEWS:
            return len(inputs) == 1 and inputs[0].is_lazy
        return self.lazy is Lazy.READS and not all(value.is_fixed for value in inputs)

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
    types: Callable[..., Type | list[Type]],
    *,
    follows_layout: bool = False,
    pure: bool = True,
    final: bool = False,
    lazy: Lazy = Lazy.EVALUATES,
) -> Callable[[Callable[..., Any]], Primitive]:
    """Declares a primitive. `types` takes the same arguments, checks them, and gives the result's type, or a list.

    The decorated function is the implementation, which builds kernels or other primitives once patterns have had their
    turn. A `final` primitive stays to the end: its function runs at once, and returns a simpler result or None.
    `follows_layout` says that inputs and outputs all have one rank, and that only attributes named `axis` and `axes`
    depend on the order of the axes, so a transpose can move across it. What is not `pure` is never folded or merged.
    """
    return lambda implementation: Primitive(implementation, types, follows_layout, pure, final, lazy)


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
