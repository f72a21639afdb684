"""Determinants, by LAPACK's LU factorisation."""

from __future__ import annotations

import numpy as np

__all__ = ["determinant"]


def determinant(x: np.ndarray) -> tuple[np.ndarray]:
    with np.errstate(all="ignore"):
        return (np.linalg.det(x),)
