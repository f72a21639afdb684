"""Random numbers from an explicit key, the same on every CPU and thread count. Each draw also gives the next key."""

from __future__ import annotations

from typing import Any

import numpy as np

from bbrt.compiler.ir.elements import element_of
from bbrt.tracing.errors import TraceError
from bbrt.tracing.jitting import jit
from bbrt.tracing.recording import OWN_DOMAIN, integers, record
from bbrt.tracing.transforms import vmap
from bbrt.tracing.values import Traced

__all__ = ["key", "normal", "split", "uniform"]


def key(seed: Any) -> Any:
    """The key for an integer seed: an int64 scalar, which can be carried, passed and stored like any other."""
    if isinstance(seed, int | np.integer):
        return np.uint64(int(seed) % 2**64).astype(np.int64)
    if not isinstance(seed, Traced | np.ndarray) or seed.dtype.kind not in "iu" or seed.ndim:
        raise TraceError(f"a seed is one integer, not {seed!r}")
    return seed.astype(np.int64)


def _derived(key: Any, number: Any) -> Traced:
    return record("DeriveKey", [key, number], {}, domain=OWN_DOMAIN)[0]


@jit
def _draw(key: Any, shape: Any, distribution: str, element: int) -> tuple[Traced, Traced]:
    (x,) = record("Draw", [key, integers(shape)], {"distribution": distribution, "dtype": element}, domain=OWN_DOMAIN)
    return x, _derived(key, 0)


def normal(key: Any, shape: Any = (), dtype: Any = np.float32) -> tuple[Any, Any]:
    """Numbers of mean 0 and variance 1, and the next key."""
    return _draw(key, shape, "normal", element_of(np.dtype(dtype)))  # type: ignore[no-any-return]


def uniform(key: Any, shape: Any = (), dtype: Any = np.float32) -> tuple[Any, Any]:
    """Numbers in [0, 1), and the next key."""
    return _draw(key, shape, "uniform", element_of(np.dtype(dtype)))  # type: ignore[no-any-return]


@jit
def split(key: Any, count: int = 2) -> Any:
    """A vector of independent keys, such as one for each entry of a `vmap`."""
    return vmap(lambda number: _derived(key, number))(np.arange(1, count + 1))
