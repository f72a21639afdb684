"""Lets buffers whose lives do not overlap share one region.

Buffers are stacked, largest first, at typical sizes. What is kept is only which lies below which, so `bind` can work
out offsets that are right for any sizes.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Atom, Dim
from bbrt.compiler.schedule.actions import Stack
from bbrt.compiler.schedule.buffers import Buffer
from bbrt.compiler.schedule.lifetimes import Life

TYPICAL_SIZE = 96  # of an open axis: like a sentence or a small image, and whole after five halvings
MAX_ALIVE = 48  # beyond this many at once the longest-lived get room of their own, which keeps planning linear


def typical_sizes(buffers: Collection[Buffer]) -> dict[Buffer, int]:
    formulas = {buffer.size for buffer in buffers}
    typical = dict.fromkeys(dims.symbols_of(*formulas), TYPICAL_SIZE)
    known: dict[Atom, Dim] = {}
    sizes = {size: max(1, dims.bounds(dims.substitute(size, typical, known))[0]) for size in formulas}
    return {buffer: sizes[buffer.size] for buffer in buffers}


def _find_overlaps(lives: Mapping[Buffer, Life]) -> tuple[dict[Buffer, list[Buffer]], list[Buffer]]:
    """For buffers in order of birth: those that each is alive with, and the ones that are set apart."""
    overlaps: dict[Buffer, list[Buffer]] = {}
    alive: list[Buffer] = []
    apart = []
    for buffer, life in lives.items():
        alive = [other for other in alive if lives[other].last >= life.first]
        overlaps[buffer] = list(alive)
        for other in alive:
            overlaps[other].append(buffer)
        alive.append(buffer)
        if len(alive) > MAX_ALIVE:
            apart.append(max(alive, key=lambda other: lives[other].last))
            alive.remove(apart[-1])
    for buffer in apart:
        del overlaps[buffer]
    return overlaps, apart


def stack(lives: Mapping[Buffer, Life], sizes: Mapping[Buffer, int]) -> Stack:
    overlaps, apart = _find_overlaps(lives)
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(overlaps, key=sizes.__getitem__, reverse=True):
        offset = 0
        for other in sorted([other for other in overlaps[buffer] if other in offsets], key=offsets.__getitem__):
            if offsets[other] >= offset + sizes[buffer]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[buffer] = offset
    below = {buffer: apart[index - 1 : index] for index, buffer in enumerate(apart)}
    for buffer in sorted(overlaps, key=offsets.__getitem__):
        lower = [other for other in overlaps[buffer] if other in offsets and offsets[other] < offsets[buffer]]
        below[buffer] = apart[-1:] + lower
    height = max((offset + sizes[buffer] for buffer, offset in offsets.items()), default=0)
    return Stack(below, height + sum(sizes[buffer] for buffer in apart))
