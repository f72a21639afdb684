"""Inverses of matrices, by LAPACK's LU factorisation."""

from __future__ import annotations

import numpy as np

from bbrt.runtime.lapack import call_lapack

__all__ = ["inverse"]


def _invert(x: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.inv(x)
    except np.linalg.LinAlgError:
        regular = np.linalg.slogdet(x.astype(np.float64)).sign != 0  # `inv` too works in float64
        inverses = np.full_like(x, np.nan)
        inverses[regular] = np.linalg.inv(x[regular])
        return inverses


def inverse(x: np.ndarray) -> tuple[np.ndarray]:
    """A singular matrix gives NaNs, and leaves the others of its batch alone."""
    return (call_lapack(_invert, x),)
