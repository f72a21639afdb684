"""Unique, and indexing on the types that kernels do not compute in."""

from __future__ import annotations

import math

import numpy as np

__all__ = ["is_nonzero", "scatter_complex", "unique"]


def is_nonzero(x: np.ndarray) -> tuple[np.ndarray]:
    return (x.astype(bool),)


def scatter_complex(x: np.ndarray, places: np.ndarray, updates: np.ndarray, *, reduction: str) -> tuple[np.ndarray]:
    """`places` holds each update's position in the flattened table."""
    table = x.flatten()
    {"add": np.add, "mul": np.multiply}[reduction].at(table, places, updates)
    return (table.reshape(x.shape),)


def unique(x: np.ndarray, *, axis: int, ascending: bool) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """How many slices differ; where each kind first occurs; each slice's kind; and how often each kind occurs.

    The arrays all have one entry per slice, so that their size does not depend on the data. All NaNs are one value.
    """
    length, width = x.shape[axis], math.prod(np.delete(x.shape, axis))
    # Ranks stand in for the values, since NumPy cannot compare rows of strings, and misorders bfloat16's NaNs.
    values = x.astype(np.float32) if x.dtype.name == "bfloat16" else x
    ranks = np.unique(np.moveaxis(values, axis, 0), return_inverse=True)[1].reshape(length, width)
    _, firsts, inverse, counts = np.unique(ranks.ravel() if width == 1 else ranks, True, True, True, axis=0)
    if not ascending:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    spare = (0, length - len(firsts))
    return len(firsts), np.pad(firsts, spare), inverse.ravel(), np.pad(counts, spare)
