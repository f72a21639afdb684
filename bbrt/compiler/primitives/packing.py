"""Packs constant weights for the tile, in the same way for every instruction set."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder
from bbrt.compiler.ir.constants import allocate, constant, identity_of, rearrange
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.views import padded_with_zeros, reshape, transpose
from bbrt.kernels.products.tile import PANEL as PANEL

MIN_NARROWED_WEIGHTS = 1 << 17  # fewer fit the second-level cache as float32, and need no decoding


def fill_panels(packed: np.ndarray, weights: np.ndarray, copy: Callable[..., None] = rearrange) -> None:
    *depth, columns = weights.shape
    whole, rest = divmod(columns, PANEL)
    if whole:
        copy(packed[:whole], np.moveaxis(weights[..., : whole * PANEL].reshape(*depth, whole, PANEL), -2, 0))
    if rest:
        copy(packed[whole, ..., :rest], weights[..., whole * PANEL :])


def pack_panels(weights: np.ndarray) -> np.ndarray:
    """[depth axes..., columns] as [panel, depth, PANEL], padded with zeros."""
    *depth, columns = weights.shape
    packed = allocate((-(-columns // PANEL), *depth, PANEL), weights.dtype)
    fill_panels(packed, weights)
    return packed.reshape(len(packed), math.prod(depth), PANEL)


def pack_words(weights: np.ndarray) -> np.ndarray:
    """The same for bytes or bfloat16s, whose last depth axis goes four or two to a word."""
    *outer, depth, columns = weights.shape
    per_word = 4 // weights.itemsize
    packed = allocate((-(-columns // PANEL), *outer, -(-depth // per_word), PANEL, per_word), weights.dtype)
    for field in range(per_word):
        part = weights[..., field::per_word, :]
        fill_panels(packed[..., : part.shape[-2], :, field], part)
    return packed.view(np.uint32).reshape(len(packed), math.prod(packed.shape[1:-2]), PANEL)


def panels(weights: Value, pack: Callable[[np.ndarray], np.ndarray] = pack_panels) -> Value:
    """The packed form of weights. A constant is packed once, however many products use it."""
    if weights.constant is None:
        padded = padded_with_zeros(weights, weights.rank - 1, 0, -weights.shape[-1] % PANEL)
        depth = dims.product(weights.shape[:-1])
        return transpose(reshape(padded, (depth, padded.shape[-1] // PANEL, PANEL)), (1, 0, 2))
    memory, key = builder().compilation.memory, (pack, identity_of(weights.constant))
    if key not in memory:
        memory[key] = weights, constant(pack(weights.constant))
    return memory[key][1]


def float16_panels(weights: Value) -> Value:
    """A constant of even depth, as kernels/products/block_quantized.pyx reads it."""
    halves = panels(weights).constant
    assert halves is not None
    return constant(halves.reshape(len(halves), 1, -1, 2 * PANEL).view(np.uint32))


def _pack_top_halves(weights: np.ndarray) -> np.ndarray:
    return pack_words(weights[..., None].view(np.uint16)[..., 1])[:, None]


def exact_bfloat_panels(weights: Value) -> Value | None:
    """A float32 matrix as block_quantized.pyx reads bfloat16s, if it is a large constant and that loses nothing."""
    if weights.constant is None or weights.constant.size < MIN_NARROWED_WEIGHTS:
        return None
    low_halves = weights.constant[..., None].view(np.uint16)[..., 0]
    if low_halves[0].any() or low_halves.any():  # the first row is enough to rule out ordinary weights
        return None
    return panels(weights, _pack_top_halves)


def padded_to_panels(vector: Value) -> Value:
    return padded_with_zeros(vector, 0, 0, -vector.size % PANEL)
