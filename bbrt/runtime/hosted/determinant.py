"""Determinants, by LAPACK's LU factorisation."""

from __future__ import annotations

import numpy as np

from bbrt.runtime.lapack import call_lapack

__all__ = ["determinant"]


def determinant(x: np.ndarray) -> tuple[np.ndarray]:
    return (call_lapack(np.linalg.det, x),)
