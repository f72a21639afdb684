"""Packs constant weights for the tile, in the same way for every instruction set."""

from __future__ import annotations

import math

import numpy as np

from bbrt.compiler.building import builder
from bbrt.compiler.constants import allocate, constant, identity_of, rearrange
from bbrt.compiler.ir import Value

PANEL = 16  # as in kernels/tile.pxd


def pack_panels(weights: np.ndarray) -> np.ndarray:
    """[depth axes..., columns] as [panel, depth, PANEL], padded with zeros."""
    *depth, columns = weights.shape
    whole, rest = divmod(columns, PANEL)
    packed = allocate((whole + bool(rest), *depth, PANEL), weights.dtype)
    if whole:
        rearrange(packed[:whole], np.moveaxis(weights[..., : whole * PANEL].reshape(*depth, whole, PANEL), -2, 0))
    if rest:
        rearrange(packed[whole, ..., :rest], weights[..., whole * PANEL :])
    return packed.reshape(len(packed), math.prod(depth), PANEL)


def panels(weights: Value) -> Value:
    """The packed form of a constant, made once however many products use it."""
    assert weights.constant is not None
    memory, key = builder().compilation.memory, ("panels", identity_of(weights.constant))
    if key not in memory:
        memory[key] = weights, constant(pack_panels(weights.constant))
    return memory[key][1]


def padded_to_panels(vector: Value) -> Value:
    assert vector.constant is not None
    return constant(pack_panels(vector.constant).reshape(-1))
