"""Decides where each scratch buffer gets its memory.

A program of one stretch knows every size before it runs, so all its buffers go in one stack, which is reserved then.
Any other program does that only for small buffers of fixed size. The rest get chunks of a heap, by instructions
before their first write and after their last use: a stretch's own buffers as one stack where that wastes little, and
the others one by one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from bbrt.compiler.ir.elements import itemsize
from bbrt.compiler.schedule.actions import (
    COPY,
    Action,
    Parameter,
    Schedule,
    Scope,
    Stack,
    Stretch,
    bytes_of,
    move,
    region_of,
)
from bbrt.compiler.schedule.buffers import Buffer, Storage
from bbrt.compiler.schedule.lifetimes import Life, Timeline
from bbrt.compiler.schedule.stacking import stack, typical_sizes
from bbrt.compiler.schedule.strides import View

SMALL_BYTES = 1 << 16  # too little to be worth giving back; on less, allocating would take a share of a kernel's time
# What enters or leaves a stretch cannot lie in the idle parts of its stack. It may add this share to the stack's size.
STACK_WASTE = 0.25
MANY_BUFFERS = 16  # a network's worth, which a plan that sees them all packs better than the heap does


def _is_small(buffer: Buffer) -> bool:
    return buffer.storage is Storage.SCRATCH and isinstance(buffer.size, int) and buffer.size <= SMALL_BYTES


def _fills_from_start(view: View) -> bool:
    return view.offset == 0 and view.has_layout("dense")


def _overwrite_in_place(action: Action, position: int, lives: dict[Buffer, Life]) -> None:
    target = action.outputs[0]
    life = lives.get(target.buffer)
    if life is None or life.first != position or target.buffer.loan or target.offset != 0:
        return
    for index in action.overwritable:
        dying = action.inputs[index].buffer
        root = dying.alias or dying
        if root not in lives or lives[root].last != position or dying.size != target.buffer.size:
            continue
        in_place = target._replace(buffer=dying)
        readers = [(number, view) for number, view in enumerate(action.inputs) if view.buffer is dying]
        if bytes_of(target) == dying.size and all(
            number in action.overwritable
            and view.is_same_as(in_place)
            and itemsize(view.element) == itemsize(target.element)
            for number, view in readers
        ):
            target.buffer.alias = root
            lives[root].last = lives.pop(target.buffer).last
            return


def _as_move(action: Action, position: int, lives: Mapping[Buffer, Life]) -> Action | None:
    """A copy of a dying buffer to the whole of another need only hand its memory over."""
    (source,), (target,) = action.inputs, action.outputs
    giver, taker = source.buffer.alias or source.buffer, target.buffer
    if giver not in lives or taker not in lives or giver is taker or lives[giver].last != position:
        return None
    if _is_small(giver) or _is_small(taker) or taker.loan or source.shape != target.shape:
        return None
    is_whole = taker.storage is Storage.VARIABLE or bytes_of(target) == taker.size
    if is_whole and _fills_from_start(source) and _fills_from_start(target):
        return move(giver, taker, bytes_of(target), action.sources)
    return None


def _adopt(chosen: Stack, stretch: Stretch, lives: dict[Buffer, Life]) -> list[Life]:
    """Puts buffers in their stack, and takes their lives out of `lives`."""
    stretch.stacks.append(chosen)
    for buffer in chosen.below:
        buffer.stack = chosen.whole
    return [lives.pop(buffer) for buffer in chosen.below]


def _stack_within_stretches(timeline: Timeline, sizes: Mapping[Buffer, int]) -> dict[Buffer, Stack]:
    lives = timeline.lives
    moves = [action for action in timeline.actions if action.kernel == "move"]
    moved = {view.buffer for action in moves for view in (*action.inputs, *action.outputs)}
    own: dict[Stretch, dict[Buffer, Life]] = defaultdict(dict)
    for buffer, life in lives.items():
        if life.last < timeline.end and buffer.storage is Storage.SCRATCH and buffer not in moved:
            stretch = timeline.stretches[life.first]
            if timeline.stretches[life.last] is stretch:
                own[stretch][buffer] = life
    stacks = {}
    for stretch, members in own.items():
        scope, chosen = stretch.scope, stack(members, sizes)
        used = {view.buffer for action in stretch.actions for view in (*action.inputs, *action.outputs)}
        passing = sum(sizes[buffer] for buffer in used if buffer in lives and buffer not in members)
        if scope.repeats or len(members) >= MANY_BUFFERS or passing <= STACK_WASTE * chosen.typical_size:
            spans = _adopt(chosen, stretch, lives)
            life = Life(min(span.first for span in spans), max(span.last for span in spans), scope)
            if scope.repeats and scope.after and len(scope.stretches) == 1:  # the next iteration wants it straight back
                life = Life(life.first, timeline.starts[scope.after], scope.after.scope)
            lives[chosen.whole], stacks[chosen.whole] = life, chosen
    return stacks


def _allocation(view: View, owner: Buffer, stacks: Mapping[Buffer, Stack], sources: tuple[str, ...]) -> Action:
    if owner in stacks:
        return Action("allocate", (), [region_of(owner)], [stacks[owner]], sources, "a stack")
    size = bytes_of(view) if owner.storage is Storage.VARIABLE else owner.size
    lenders, parameters = [], list[Parameter]([size])
    if owner.loan:
        lenders.append(region_of(owner.loan.lender))
        parameters.append(owner.loan.condition)
    return Action("allocate", lenders, [region_of(owner)], parameters, sources, f"{size} bytes")


def _add_allocations(timeline: Timeline, stacks: Mapping[Buffer, Stack]) -> None:
    frees: dict[int, list[View]] = defaultdict(list)
    for buffer, life in timeline.lives.items():
        for position in timeline.ends(life):
            action = timeline.actions[position]
            if action.kernel != "move" or action.inputs[0].buffer is not buffer:
                frees[position].append(region_of(buffer))
    allocated_in: dict[Buffer, Scope] = {}
    for position, (action, stretch) in enumerate(zip(timeline.actions, timeline.stretches)):
        for view in action.outputs:
            owner = view.buffer.stack or view.buffer
            if owner not in timeline.lives or action.kernel == "append":
                continue
            is_allocated = owner in allocated_in and allocated_in[owner] in stretch.scope.outwards()
            if owner.storage is Storage.VARIABLE or not is_allocated:
                allocated_in[owner] = stretch.scope
                if action.kernel != "move":
                    stretch.actions.append(_allocation(view, owner, stacks, action.sources))
        if position == timeline.starts[stretch]:
            stretch.actions = []
        else:
            stretch.actions.append(action)
        if position in frees:
            stretch.actions.append(Action("free", frees[position]))


def plan_memory(schedule: Schedule) -> None:
    timeline, first = Timeline(schedule), schedule.stretches[0]
    lives = timeline.lives
    for position, action in enumerate(timeline.actions):
        if action.overwritable:
            _overwrite_in_place(action, position, lives)
    sizes = typical_sizes(lives)
    lasting = lives
    if len(schedule.stretches) > 1:
        lasting = {buffer: life for buffer, life in lives.items() if _is_small(buffer) and life.last < timeline.end}
        for position, action in enumerate(timeline.actions):
            if action.kernel == COPY:
                timeline.actions[position] = _as_move(action, position, lives) or action
    if lasting:
        schedule.reserved.append(stack(lasting, sizes))
        _adopt(schedule.reserved[0], first, lives)
    if lives:
        _add_allocations(timeline, _stack_within_stretches(timeline, sizes))
