"""Lets a carried value that a loop concatenates onto grow where it lies.

The value has room to spare along the axis. While an iteration's result fits there, it borrows that memory and only the
new parts are written. When it does not, it moves to a buffer with room to spare again, so the total work is linear.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.sizes import fresh_symbol
from bbrt.compiler.primitives.views import concatenate, inverse, transposed
from bbrt.compiler.schedule.actions import COPY, Action, view_with_room
from bbrt.compiler.schedule.buffers import Loan, Storage
from bbrt.compiler.schedule.strides import View


class Growth(NamedTuple):
    axis: int
    old: View  # the carried value
    new: View  # an iteration's result
    kept: View  # the part of the result that is the carried value
    fits: Dim
    capacity: Symbol
    start: Symbol
    next_capacity: Dim
    next_start: Dim

    def first_sizes(self, initial: View) -> list[tuple[Symbol, Dim]]:
        return [(self.capacity, initial.shape[self.axis]), (self.start, 0)]

    def next_sizes(self) -> list[tuple[Symbol, Dim]]:
        return [(self.capacity, self.next_capacity), (self.start, self.next_start)]

    def skip_copy(self, actions: Iterable[Action]) -> None:
        """Makes the copy of the carried value into the result an empty one whenever it is there already."""
        for action in actions:
            if action.kernel == COPY and action.inputs[0].buffer is self.old.buffer:
                (source,), (target,) = action.inputs, action.outputs
                order = _order_between(source, self.old)
                if order and target.transposed(order).is_same_as(self.kept):
                    count = dims.select(self.fits, 0, self.old.shape[self.axis])
                    action.inputs = [self.old.sliced(self.axis, 0, count)]
                    action.outputs = [self.kept.sliced(self.axis, 0, count)]


def _order_between(view: View, original: View) -> list[int] | None:
    """The permutation that makes a transposed view the original again, if there is one."""
    axes, order = list(zip(view.shape, view.strides)), []
    for axis in zip(original.shape, original.strides):
        order += [index for index, other in enumerate(axes) if other == axis and index not in order][:1]
    return order if len(order) == len(axes) == len(original.shape) and view.offset == original.offset else None


def _position_in(result: Value, carried: Value, axis: int) -> Dim | None:
    """Where the carried value starts along `axis`, if the result is made of it by concatenating on that axis."""
    same_order = tuple(range(result.rank))
    waiting: list[tuple[Value, tuple[int, ...], Dim]] = [(result, same_order, 0)]  # with the result's axis for each
    seen = set()
    while waiting:
        value, axes, start = waiting.pop()
        if value is carried and axes == same_order:
            return start
        if value in seen:
            continue
        seen.add(value)
        if node := made_by(value, transposed):
            order = inverse(node.attributes["permutation"])
            waiting.append((node.inputs[0], tuple(axes[index] for index in order), start))
        elif (node := made_by(value, concatenate)) and axes[node.attributes["axis"]] == axis:
            for part in node.inputs:
                waiting.append((part, axes, start))
                start += part.shape[node.attributes["axis"]]
    return None


def find_growth(carried: Value, result: Value) -> Growth | None:
    changed = [axis for axis, size in enumerate(carried.shape) if size != result.shape[axis]]
    if len(changed) != 1:
        return None
    axis = changed[0]
    before = _position_in(result, carried, axis)
    if before is None:
        return None
    length, next_length = carried.shape[axis], result.shape[axis]
    after = next_length - length - before
    capacity, start = fresh_symbol("the room for a growing value"), fresh_symbol("the start of a growing value")
    old_start = 0 if before == 0 else start.size
    fits = dims.both(dims.at_most(before, old_start), dims.at_most(old_start + length + after, capacity.size))
    spare = next_length // 2  # each element is then copied three times at most, and a third of the room is idle at most
    spare_before = 0 if before == 0 else spare if after == 0 else spare // 2
    next_capacity = dims.select(fits, capacity.size, next_length + spare)
    next_start = dims.select(fits, old_start - before, spare_before)
    old = view_with_room(carried, axis, capacity.size, old_start, Storage.VARIABLE)
    new = view_with_room(result, axis, next_capacity, next_start, Storage.SCRATCH)
    new.buffer.loan = Loan(old.buffer, fits)
    kept = new.sliced(axis, before, length)
    return Growth(axis, old, new, kept, fits, capacity, start, next_capacity, next_start)
