"""Lets buffers whose lifetimes do not overlap share memory.

Buffers are stacked, largest first, at typical sizes. What is kept is only which lies below which, so `bind` can work
out offsets that are right for any sizes.
"""

from __future__ import annotations

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Atom, Dim
from bbrt.compiler.ir.elements import itemsize
from bbrt.compiler.schedule.actions import Action, Buffer, Schedule

TYPICAL_SIZE = 96
MAX_ALIVE = 48  # beyond this many at once the longest-lived get room of their own, which keeps planning linear


def _find_lifetimes(actions: list[Action]) -> list[Buffer]:
    buffers: dict[Buffer, None] = {}
    for position, action in enumerate(actions):
        for view in [*action.inputs, *action.outputs]:
            if view.buffer not in buffers:
                buffers[view.buffer], view.buffer.first = None, position
            view.buffer.last = position
    return [buffer for buffer in buffers if buffer.pooled]


def _overwrite_in_place(action: Action, position: int) -> None:
    target = action.outputs[0]
    if not target.buffer.pooled or target.buffer.first != position:
        return
    for index in action.overwritable:
        dying = action.inputs[index].buffer
        if not dying.pooled or (dying.last, dying.home, dying.size) != (
            position,
            target.buffer.home,
            target.buffer.size,
        ):
            continue
        in_place = target._replace(buffer=dying)
        readers = [(number, view) for number, view in enumerate(action.inputs) if view.buffer is dying]
        whole = target.offset == 0 and dims.product(target.shape) * itemsize(target.element) == dying.size
        if whole and all(
            number in action.overwritable
            and view.is_same_as(in_place)
            and itemsize(view.element) == itemsize(target.element)
            for number, view in readers
        ):
            target.buffer.alias = dying.alias or dying
            target.buffer.alias.last = target.buffer.last
            return


def _find_overlaps(buffers: list[Buffer]) -> tuple[dict[Buffer, list[Buffer]], list[Buffer]]:
    """For buffers in order of birth: those that each is alive with, and the ones that are set apart."""
    overlaps: dict[Buffer, list[Buffer]] = {}
    alive: list[Buffer] = []
    apart = []
    for buffer in buffers:
        alive = [other for other in alive if other.last >= buffer.first]
        overlaps[buffer] = list(alive)
        for other in alive:
            overlaps[other].append(buffer)
        alive.append(buffer)
        if len(alive) > MAX_ALIVE:
            apart.append(max(alive, key=lambda other: other.last))
            alive.remove(apart[-1])
    for buffer in apart:
        del overlaps[buffer]
    return overlaps, apart


def _stack(buffers: list[Buffer]) -> list[Buffer]:
    overlaps, apart = _find_overlaps(buffers)
    typical = dict.fromkeys(dims.symbols_of(*(buffer.size for buffer in buffers)), TYPICAL_SIZE)
    known: dict[Atom, Dim] = {}
    sizes: dict[Buffer, int] = {buffer: max(1, dims.substitute(buffer.size, typical, known)) for buffer in overlaps}  # type: ignore[misc,type-var]
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(overlaps, key=lambda buffer: -sizes[buffer]):
        offset = 0
        for other in sorted((other for other in overlaps[buffer] if other in offsets), key=offsets.__getitem__):
            if offsets[other] >= offset + sizes[buffer]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[buffer] = offset
    for index, buffer in enumerate(apart):
        buffer.below = apart[index - 1 : index]
    for buffer in overlaps:
        buffer.below = apart[-1:] + [
            other for other in overlaps[buffer] if offsets.get(other, offsets[buffer]) < offsets[buffer]
        ]
    return apart + sorted(overlaps, key=offsets.__getitem__)


def plan_memory(schedule: Schedule) -> None:
    actions = [action for stretch in schedule.stretches for action in stretch.actions]
    buffers = _find_lifetimes(actions)
    for position, action in enumerate(actions):
        if action.overwritable:
            _overwrite_in_place(action, position)
    for buffer in buffers:
        if buffer.alias is None and buffer.home is not None:
            buffer.home.pool.append(buffer)
    for stretch in schedule.stretches:
        stretch.pool = _stack(stretch.pool)
