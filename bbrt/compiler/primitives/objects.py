"""Sequences, maps and optionals. bbrt/runtime/containers.py describes their types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import made_by, primitive
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.elements import INT64, OBJECT
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.ir.guards import Undecided
from bbrt.compiler.primitives.kernels import host
from bbrt.compiler.primitives.sizes import sizes_of
from bbrt.program import describe_container


def container_for(value: Value) -> Any:
    if value.element == OBJECT:
        return value.container
    return ["tensor", value.element, [size if isinstance(size, int) else None for size in value.shape]]


def object_type(*container: Any) -> Type:
    return Type(OBJECT, (), list(container))


def contained(value: Value, kind: str) -> list[Any]:
    """The parts of the type of a value that must be of this kind."""
    container = container_for(value)
    if container[0] == "optional" != kind:  # a loop may begin with an optional, and carry its content from then on
        container = container[1]
    require(container[0] == kind, "expected a value of the kind {0}, found {1}", kind, describe_container(container))
    return container[1:]


def covering(a: Any, b: Any) -> Any:
    """The narrowest type that covers two, either of which may be None for none."""
    if a is None or b is None or a == b:
        return a or b
    if "optional" in (a[0], b[0]):
        return ["optional", covering(*(each[1] if each[0] == "optional" else each for each in (a, b)))]
    if b[0] == "nothing":
        a, b = b, a
    if a[0] == "nothing" and (a[1] == OBJECT or a[1] == b[1] or b[1] == OBJECT):
        return b if b[1] != OBJECT else a
    alike = a[0] == b[0] and (a[0] == "sequence" or a[1] == b[1])
    require(alike, "expected one type, found {0} and {1}", describe_container(a), describe_container(b))
    if a[0] != "tensor":
        return [*a[:-1], covering(a[-1], b[-1])]
    if a[2] is None or b[2] is None or len(a[2]) != len(b[2]):
        return ["tensor", a[1], None]
    return ["tensor", a[1], [size if size == other else None for size, other in zip(a[2], b[2])]]


def pack(value: Value) -> Value:
    """A tensor as an object, whose shape is no longer part of its type."""
    if value.element == OBJECT:
        return value
    return host("objects.optional", [value], object_type(*container_for(value)))


def unpack(packed: Value, element: int, sizes: Sequence[Any]) -> Value:
    """The tensor in an object. Sizes given as None are read at run time."""
    if any(size is None for size in sizes):
        found = sizes_of(host("objects.shape", [packed], Type(INT64, (len(sizes),))), 0, dims.LARGEST >> 8)
        sizes = [read if size is None else size for size, read in zip(sizes, found)]
    return host("objects.present", [packed], Type(element, tuple(sizes)))


def known_sizes(container: Any) -> list[Any]:
    require(container[0] != "nothing", "the sequence is empty")
    require(container[0] == "tensor", "expected tensors, found {0}", describe_container(container))
    if container[2] is None:
        raise Undecided("the rank of what it reads is not known until the model runs")
    return list(container[2])


def fetch(name: str, inputs: Sequence[Value], container: Any, **keywords: Any) -> Value:
    """Calls a host function whose result has this type."""
    if container[0] not in ("tensor", "nothing"):
        return host(name, inputs, object_type(*container), **keywords)
    sizes = known_sizes(container)
    if all(size is not None for size in sizes):
        return host(name, inputs, Type(container[1], tuple(sizes)), **keywords)
    return unpack(host(name, inputs, Type(OBJECT, ()), **keywords), container[1], sizes)


def _listed_type(*items: Value, element: int) -> Type:
    container = ["nothing", element]
    for item in items:
        container = covering(container, container_for(item))
    return object_type("sequence", container)


@primitive(_listed_type, pure=False)
def listed(*items: Value, element: int) -> Value:
    """A sequence whose items the compiler follows. It costs an instruction only if it is used as a whole."""
    return host("objects.listed", items, _listed_type(*items, element=element))


def items_of(sequence: Value) -> list[Value] | None:
    node = made_by(sequence, listed)
    return list(node.inputs) if node else None
