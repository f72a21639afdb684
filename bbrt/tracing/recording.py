"""The trace under way: the scopes that nodes are recorded in, and the functions that record one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx

from bbrt.compiler.frontend.lower import apply_operator
from bbrt.compiler.ir import constants
from bbrt.compiler.ir.building import Compilation, building
from bbrt.compiler.ir.elements import STRING, element_of
from bbrt.compiler.ir.graph import Type, Value
from bbrt.errors import ModelError
from bbrt.runtime.bools import with_plain_bools
from bbrt.tracing.errors import TraceError
from bbrt.tracing.values import Traced

OPSET = 21  # unless an operator needs a later one
OWN_DOMAIN = "bbrt"


@dataclass(eq=False, slots=True)
class Record:
    """A node. An attribute may be a `Scope`, which is written as a subgraph."""

    operator: str
    domain: str
    inputs: Sequence[Traced | None]
    outputs: list[Traced]
    attributes: Mapping[str, Any]
    metadata: Mapping[str, str]
    effect: bool  # it stays even if nothing uses its results

    @property
    def reads(self) -> list[Traced]:
        bodies = [body for body in self.attributes.values() if isinstance(body, Scope)]
        return [each for each in self.inputs if each is not None] + [each for body in bodies for each in body.captures]


@dataclass(eq=False)
class Scope:
    """The main graph, the body of a module, or a subgraph."""

    trace: Trace
    inputs: list[Traced] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    outputs: list[Traced] = field(default_factory=list)
    captures: list[Traced] = field(default_factory=list)  # the constants and outer values that it uses
    is_open: bool = True

    @property
    def effect(self) -> bool:
        return any(record.effect for record in self.records)

    def parameter(self, value: Value, weak: bool = False) -> Traced:
        self.inputs.append(Traced(value, self, weak))
        return self.inputs[-1]

    def finish(self, outputs: Sequence[Any]) -> None:
        """Sets the outputs, and drops the nodes that they do not need."""
        self.outputs = [traced(output) for output in outputs]
        needed = dict.fromkeys(self.outputs)
        kept = []
        for record in reversed(self.records):
            if record.effect or any(output in needed for output in record.outputs):
                kept.append(record)
                needed.update(dict.fromkeys(record.reads))
        self.records = kept[::-1]
        self.captures = [value for value in reversed(needed) if value.scope is not self]


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.counts = dict.fromkeys(taken, 0)

    def new(self, stem: str) -> str:
        name = stem
        while name in self.counts:
            self.counts[stem] += 1
            name = f"{stem}_{self.counts[stem]}"
        self.counts[name] = 0
        return name


class Trace:
    def __init__(self) -> None:
        self.scope = Scope(self)
        self.path: tuple[str, ...] = ()  # the modules that are being called
        self.opsets = {"": OPSET}
        self.functions: dict[Any, onnx.FunctionProto] = {}  # by body and types
        self.function_names = Names()
        self.slots: dict[str, Any] = {}  # what each returns
        self.constants: dict[Any, Traced] = {}
        self.sizes: dict[str, tuple[Traced, int]] = {}  # an input and an axis for each name of a size
        self.closed_over: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()  # what became constants, by id
        self.cleanup = contextlib.ExitStack()  # run when the trace ends

    def need(self, domain: str, version: int) -> None:
        self.opsets[domain] = max(self.opsets.get(domain, 0), version)


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
_tags: ContextVar[Mapping[str, str]] = ContextVar("tags")
is_tracing = _trace.get  # the trace under way or None, as a call with no Python frame


def current() -> Trace:
    if (trace := _trace.get()) is None:
        raise TraceError("this works only inside a function given to bbrt.trace or bbrt.jit, on its thread")
    return trace


@contextlib.contextmanager
def tracing() -> Iterator[Trace]:
    trace = Trace()
    token, tags_token = _trace.set(trace), _tags.set({})
    try:
        with building(Compilation()), trace.cleanup:
            yield trace
    finally:
        trace.scope.is_open = False
        _trace.reset(token)
        _tags.reset(tags_token)


@contextlib.contextmanager
def inner_scope(module: str = "", resumed: Scope | None = None) -> Iterator[Scope]:
    trace = current()
    outer, path = trace.scope, trace.path
    scope = trace.scope = resumed or Scope(trace)
    scope.is_open = True
    trace.path += (module,) if module else ()
    try:
        yield scope
    finally:
        scope.is_open = False
        trace.scope, trace.path = outer, path


def tags() -> Mapping[str, str]:
    return _tags.get({})


@contextlib.contextmanager
def tagged(metadata: Mapping[str, str]) -> Iterator[None]:
    """Adds these `metadata_props` to every node that is recorded meanwhile."""
    token = _tags.set({**tags(), **metadata})
    try:
        yield
    finally:
        _tags.reset(token)


def _stored(array: np.ndarray, weak: bool) -> Traced:
    """Takes a copy, since the caller may change the array later. Equal arrays are stored once."""
    if array.dtype.kind in "OU":
        if not all(isinstance(item, str) for item in array.flat):
            raise TraceError(f"expected an array, a number or a traced value, found {array.flat[0]!r}")
        return Traced(constants.constant(array.astype(object), STRING), None)
    array = with_plain_bools(array.astype(array.dtype.newbyteorder("="), copy=False))
    known, key = current().constants, (array.dtype, array.shape, weak, array.tobytes())
    if key not in known:
        copy = np.frombuffer(key[-1], array.dtype).reshape(array.shape)
        known[key] = Traced(constants.constant(copy), None, weak)
    return known[key]


def _holds_traced(data: Any) -> bool:
    return isinstance(data, Traced) or (isinstance(data, tuple | list) and any(map(_holds_traced, data)))


def traced(data: Any, dtype: Any = None) -> Traced:
    """Like `np.asarray`, for traced values, arrays, numbers and nested lists of them."""
    if isinstance(data, Traced):
        scope = data.scope
        if scope is not None and not (scope.is_open and scope.trace is current()):
            raise TraceError(f"{data!r} belongs to another trace, or to a module or body that has ended; return it")
        if dtype is None or (data.dtype == dtype and not data.weak):
            return data
        return operate("Cast", data, to=element_of(np.dtype(dtype)))
    if _holds_traced(data):
        return traced(np.stack([traced(item) for item in data]), dtype)  # type: ignore[arg-type]
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(data, dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise TraceError(f"a {type(data).__name__} cannot become a constant: {error}") from None
    if isinstance(data, np.ndarray):
        current().closed_over[id(data)] = data
    return _stored(array, dtype is None and type(data) in (int, float))


def record_node(
    operator: str,
    inputs: Sequence[Any],
    results: Sequence[Type | Value],
    attributes: Mapping[str, Any] | None = None,
    *,
    domain: str = OWN_DOMAIN,
    effect: bool = False,
) -> list[Traced]:
    """Records a node whose results the caller has worked out, by default one of bbrt's own."""
    trace = current()
    operands = [None if each is None else traced(each) for each in inputs]
    outputs = [Traced(each if isinstance(each, Value) else Value(each), trace.scope) for each in results]
    attributes = attributes or {}
    effect = effect or any(isinstance(body, Scope) and body.effect for body in attributes.values())
    trace.opsets.setdefault(domain, 1)
    trace.scope.records.append(Record(operator, domain, operands, outputs, attributes, tags(), effect))
    return outputs


@contextlib.contextmanager
def blamed(name: str, operands: Sequence[Traced | None]) -> Iterator[None]:
    """Turns the compiler's errors into ones that name the operation, its operands and the caller's line."""
    try:
        yield
    except TraceError:
        raise
    except (ModelError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        found = ", ".join("None" if each is None else str(each.value) for each in operands)
        raise TraceError(f"{'/'.join([*current().path, name])}({found}): {error}") from None


def record(
    operator: str,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    outputs: int = 1,
    *,
    domain: str = "",
    bodies: Mapping[str, Any] | None = None,
) -> list[Traced]:
    """Records an operator that the compiler knows. `bodies` has a function on lowered values for each subgraph."""
    operands = [None if each is None else traced(each) for each in inputs]
    values = [None if each is None else each.value for each in operands]
    opset = current().opsets.get(domain, 1)
    with blamed(operator, operands):
        lowered = {**attributes, **(bodies or {})}
        results = apply_operator(operator, *values, domain=domain, opset=opset, outputs=outputs, **lowered)
    return record_node(operator, operands, results, attributes, domain=domain)


def operate(operator: str, /, *inputs: Any, **attributes: Any) -> Traced:
    """Records a standard operator that has one result."""
    return record(operator, inputs, attributes)[0]


def integers(numbers: Any) -> Traced:
    """An int64 vector, from a number or a sequence of numbers that may be traced."""
    vector = traced(numbers)
    if vector.dtype.kind not in "iu" and vector.value.size != 0:
        raise TraceError(f"expected integers, found {numbers!r}")
    if not isinstance(numbers, Traced) and not _holds_traced(numbers):
        return traced(np.reshape(numbers, -1), np.int64)
    vector = traced(vector, np.int64)
    return vector if vector.ndim else operate("Unsqueeze", vector, integers(0))
