"""Keeps a model's ONNX graph beside its program, without a second copy of its weights.

The graph is kept as `reading` leaves it, with its large tensors as blocks. A block is stored as the constant that
equals it, or as a recipe that has been tried and rebuilds it, or else as it is. docs/format.md has the details.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from bbrt.compiler import Options, compile_program
from bbrt.compiler.frontend.messages import ModelProto
from bbrt.compiler.frontend.reading import Source
from bbrt.compiler.frontend.reading import read_model as read_model
from bbrt.compiler.frontend.slots import fill_slots as fill_slots
from bbrt.compiler.ir.copies import CopyLog, Extents, owner_of
from bbrt.compiler.saving.recipes import follow, recipe
from bbrt.program import Program
from bbrt.runtime.encoding import decode, encode
from bbrt.runtime.file import File, SavedGraph, bytes_of, join, streamed
from bbrt.runtime.mapping import check_intact, evict, spill
from bbrt.terminal import progress

SPILLED_BYTES = 1 << 20  # from here up, originals wait for `save` in a temporary file and not in memory
COLLECTED_BYTES = 1 << 23  # from here up, freeing the compiler's copies at once is worth a garbage collection
YOUNG_OBJECTS = 200_000  # between collections while compiling: about what a graph of 5,000 nodes takes
_PIECE_BYTES = 1 << 18  # compared at a time
_BAD_DATA = (ValueError, TypeError, LookupError, OverflowError)


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    if len(a) != len(b):
        return False
    if a.ctypes.data == b.ctypes.data:
        return True
    pieces = [slice(start, start + _PIECE_BYTES) for start in range(0, len(a), _PIECE_BYTES)]
    return all(bytearray(a[piece].data) == b[piece].data for piece in pieces)  # a memcmp, unlike two views' ==


def _sample(data: np.ndarray) -> tuple[int, bytes]:
    return len(data), data[:64].tobytes()


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A graph's objects live until the end, so the usual collections only walk them over and over."""
    young, *older = gc.get_threshold()
    if not 0 < young < YOUNG_OBJECTS:  # the program's own choice, or another compile's
        yield
        return
    gc.set_threshold(YOUNG_OBJECTS, *older)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == YOUNG_OBJECTS:
            gc.set_threshold(young, *gc.get_threshold()[1:])


def compile_with_graph(source: Source, options: dict[str, Any]) -> tuple[Program, SavedGraph]:
    """Both may still view the source's memory."""
    graph, log = source.proto.SerializeToString(), CopyLog(source.blocks)
    with progress("bbrt: compiling"), _collecting_rarely(), log.recording():
        program = compile_program(source, Options(**options))
        if sum(map(len, source.blocks)) >= COLLECTED_BYTES:
            gc.collect(1)  # graphs are full of cycles; they are still young, and the program's own objects are not
    constants = [bytes_of(constant) for constant in program.constants]
    extents, by_sample = Extents(constants), {_sample(constant): index for index, constant in enumerate(constants)}
    originals: list[np.ndarray] = []

    def describe(number: int, block: np.ndarray) -> tuple[Any, ...]:
        index = by_sample.get(_sample(block))
        if index is not None and _are_equal(block, constants[index]):
            return "constant", index
        temporaries, steps = recipe(log, number, extents)
        with suppress(*_BAD_DATA):
            if steps and follow(len(block), temporaries, steps, constants) == block.data:
                return "recipe", len(block), temporaries, steps
        originals.append(block)
        return "original", len(originals) - 1

    blocks = []
    for number, block in enumerate(source.blocks):
        blocks.append(describe(number, block))
        evict(block)
        check_intact(block)
    return program, SavedGraph(encode({"options": options, "graph": graph, "blocks": blocks}), originals)


def _set_aside(originals: list[np.ndarray], may_use_disk: bool) -> list[np.ndarray]:
    ends = np.cumsum([len(block) for block in originals]).tolist()
    if may_use_disk and ends and ends[-1] >= SPILLED_BYTES:
        spilled = spill(streamed(originals))
        if spilled is not None:
            return np.split(spilled, ends[:-1])
    return [block.copy() for block in originals]


def detach(source: Source, program: Program, graph: SavedGraph, may_use_disk: bool) -> tuple[Program, SavedGraph]:
    """Copies whatever still views the source, which should not be kept alive."""
    borrowed = {id(owner_of(block)) for block in source.blocks}
    constants = [
        join([constant]).view(constant.dtype).reshape(constant.shape)
        if id(owner_of(constant)) in borrowed
        else constant
        for constant in program.constants
    ]
    return program._replace(constants=constants), SavedGraph(
        graph.description, _set_aside(graph.originals, may_use_disk)
    )


def recover(saved: File) -> Source:
    """The graph that a file was compiled from."""
    stored = {"constant": saved.constants, "original": saved.graph.originals}
    try:
        description = decode(saved.graph.description)
        blocks = [
            np.frombuffer(follow(details[0], details[1], details[2], saved.constants), np.uint8)
            if kind == "recipe"
            else stored[kind][details[0]]
            for kind, *details in description["blocks"]
        ]
        return Source(ModelProto.FromString(description["graph"]), blocks)
    except (*_BAD_DATA, DecodeError, MemoryError) as error:
        raise saved.damaged(f"its graph cannot be rebuilt: {error}") from None
