"""Hashes of strings."""

from __future__ import annotations

import numpy as np

from bbrt.kernels.classical.murmur import hash_bytes

__all__ = ["murmur"]


def murmur(strings: np.ndarray, *, seed: int) -> tuple[np.ndarray]:
    hashes = [hash_bytes(text.encode(errors="surrogatepass"), seed) for text in strings.flat]
    return (np.array(hashes, np.uint32).reshape(strings.shape),)
