"""Sequences and optionals. Where a sequence's items are known, as after PyTorch's `split`, they stay tensors."""

from __future__ import annotations

from typing import Any

from bbrt.compiler.frontend.messages import TypeProto
from bbrt.compiler.frontend.ops.standard.shapes import join
from bbrt.compiler.frontend.ports import container_of
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import checked_axis, require, same_shape, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import BOOL, FLOAT32, INT32, INT64, OBJECT
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives import views
from bbrt.compiler.primitives.control import Body, loop
from bbrt.compiler.primitives.kernels import host
from bbrt.compiler.primitives.objects import (
    contained,
    container_for,
    covering,
    fetch,
    items_of,
    known_sizes,
    listed,
    object_type,
)
from bbrt.compiler.primitives.sizes import checked_size, size_of, sizes_of
from bbrt.program import ELEMENT_NAMES

MAX_FOLLOWED = 64  # items of a sequence that the compiler follows one by one


def _item_type(sequence: Value) -> Any:
    return contained(sequence, "sequence")[0]


def _known_place(sequence: Value, position: Value, past_end: int = 0) -> tuple[list[Value], int] | None:
    """The items and the position from 0 up, if both are known and the position is in range."""
    require(position.element in (INT32, INT64), "expected an integer position, found {0}", position)
    same_size(position.size, 1, "the number of positions and 1")
    items = items_of(sequence)
    if items is None or position.constant is None:
        return None
    place, count = position.constant.item(), len(items)
    require(-count <= place < count + past_end, "position {0} is out of range for a sequence of {1}", place, count)
    return items, place + (count if place < 0 else 0)


@operator
def SequenceEmpty(*, dtype: int = FLOAT32) -> Value:
    require(dtype in range(1, len(ELEMENT_NAMES)), "{0} is not an element type", dtype)
    return listed(element=dtype)


@operator
def SequenceConstruct(first: Value, *others: Value) -> Value:
    return listed(first, *others, element=first.element)


@operator
def SequenceLength(sequence: Value) -> Value:
    _item_type(sequence)
    items = items_of(sequence)
    return host("objects.length", [sequence], Type(INT64, ())) if items is None else constant(len(items), INT64)


@operator
def SequenceAt(sequence: Value, position: Value) -> Value:
    if known := _known_place(sequence, position):
        return known[0][known[1]]
    return fetch("objects.at", [sequence, position], _item_type(sequence))


@operator
def SequenceInsert(sequence: Value, item: Value, position: Value | None = None) -> Value:
    container = covering(_item_type(sequence), container_for(item))
    known = _known_place(sequence, position or constant(len(items_of(sequence) or ()), INT64), past_end=1)
    if known and len(known[0]) < MAX_FOLLOWED:
        items, place = known
        return listed(*items[:place], item, *items[place:], element=item.element)
    return host("objects.insert", [sequence, item, *[position] * bool(position)], object_type("sequence", container))  # type: ignore[list-item]


@operator
def SequenceErase(sequence: Value, position: Value | None = None) -> Value:
    position = position or constant(-1, INT64)
    if (known := _known_place(sequence, position)) and len(known[0]) <= MAX_FOLLOWED:
        items, place = known
        return listed(*items[:place], *items[place + 1 :], element=items[0].element)
    return host("objects.erase", [sequence, position], object_type("sequence", _item_type(sequence)))


def _known_parts(total: Any, split: Value) -> list[Any] | None:
    """The size of each part, if their number is known and small."""
    if split.rank == 1 and isinstance(split.size, int) and split.size <= MAX_FOLLOWED:
        sizes = [checked_size(size, "a part's size") for size in sizes_of(split)]
        same_size(total, sum(sizes), "the axis and the sum of its parts")
        return sizes
    if split.rank == 0 and split.constant is not None and isinstance(total, int):
        step = split.constant.item()
        if 0 <= total <= step * MAX_FOLLOWED and step > 0:
            return [min(step, total - start) for start in range(0, total, step)]
    return None


@operator
def SplitToSequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    axis, squeeze, size = checked_axis(axis, x.rank), not split and not keepdims, None if split else 1
    split = split or constant(1, INT64)
    require(split.rank <= 1 and split.element in (INT32, INT64), "expected one size or a list, found {0}", split)
    if (sizes := _known_parts(x.shape[axis], split)) is not None:
        parts = views.split(x, axis, sizes)
        if squeeze:
            parts = [views.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
        return listed(*parts, element=x.element)
    item = container_for(x)
    item[2][axis : axis + 1] = [] if squeeze else [size]
    return host("objects.split", [x, split], object_type("sequence", item), axis=axis, squeeze=squeeze)


@operator
def ConcatFromSequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    item, items = _item_type(sequence), items_of(sequence)
    if items and not new_axis:
        return join(items, axis)
    sizes = known_sizes(item)
    axis = checked_axis(axis, len(sizes) + bool(new_axis))
    if items:
        for other in items[1:]:
            same_shape(items[0].shape, other.shape)
        return views.stack(items, axis)
    sizes[axis : axis + (not new_axis)] = [None]
    return fetch("objects.join", [sequence], ["tensor", item[1], sizes], axis=axis, new_axis=bool(new_axis))


@operator
def SequenceMap(first: Value, *others: Value, body: Body, outputs: int) -> list[Value]:
    count = SequenceLength(first)
    for other in others:
        if other.element == OBJECT:
            same_size(size_of(count), size_of(SequenceLength(other)), "the sequences' lengths")

    def extended(index: Value, results: list[Value]) -> list[Value]:
        items = body(*(SequenceAt(each, index) if each.element == OBJECT else each for each in (first, *others)))
        require(len(items) == outputs, "its body gives {0} values for {1} outputs", len(items), outputs)
        return [SequenceInsert(result, item) for result, item in zip(results, items)]

    results = [listed(element=OBJECT) for _ in range(outputs)]
    if (items := items_of(first)) is not None and len(items) <= MAX_FOLLOWED:
        for index in range(len(items)):
            results = extended(constant(index, INT64), results)
        return results
    return loop(count, None, results, lambda index, going, *carried: [going, *extended(index, list(carried))], body)


@operator
def Optional(content: Value | None = None, *, type: TypeProto | None = None) -> Value:
    if content:
        return host("objects.optional", [content], object_type("optional", container_for(content)))
    require(type is not None, "it needs an input or a type")
    return host("objects.optional", [], object_type("optional", container_of(type)))  # type: ignore[arg-type]


@operator
def OptionalHasElement(x: Value | None = None) -> Value:
    if x is None or container_for(x)[0] != "optional":
        return constant(x is not None)
    return host("objects.is_present", [x], Type(BOOL, ()))


@operator
def OptionalGetElement(x: Value) -> Value:
    return fetch("objects.present", [x], x.container[1]) if container_for(x)[0] == "optional" else x
