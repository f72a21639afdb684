"""Determinants, by LAPACK's LU factorisation."""

from __future__ import annotations

import numpy as np

from bbrt._forks import no_fork

__all__ = ["determinant"]


def determinant(x: np.ndarray) -> tuple[np.ndarray]:
    with no_fork, np.errstate(all="ignore"):
        return (np.linalg.det(x),)
