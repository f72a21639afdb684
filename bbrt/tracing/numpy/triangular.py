"""Cholesky factors and triangular solves, which ONNX lacks."""

from __future__ import annotations

from typing import Any

import numpy as np

from bbrt.tracing.jitting import also_outside_traces
from bbrt.tracing.numpy.elementwise import promoted
from bbrt.tracing.recording import OWN_DOMAIN, record, traced
from bbrt.tracing.values import Traced, implements


@implements(np.linalg.cholesky)
def cholesky(a: Traced, *, upper: bool = False) -> Traced:
    a = promoted(a.mT if upper else a, 1.0)[0]
    (factor,) = record("Cholesky", [a], {}, domain=OWN_DOMAIN)
    return factor.mT if upper else factor


@also_outside_traces
def solve_triangular(a: Any, b: Any, lower: bool = True) -> Any:
    """The x with a @ x = b, for a vector b or matrices whose batches broadcast. Only one triangle of `a` is read."""
    a, b, _ = promoted(traced(a), traced(b), 1.0)
    (x,) = record("SolveTriangular", [a, b[:, None] if b.ndim == 1 else b], {"lower": int(lower)}, domain=OWN_DOMAIN)
    return x[..., 0] if b.ndim == 1 else x
