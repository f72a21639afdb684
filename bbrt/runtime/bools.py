"""NumPy takes any byte but zero for True, as in Pillow's masks. Kernels take a bool to be 0 or 1."""

import numpy as np


def with_plain_bools(array: np.ndarray) -> np.ndarray:
    """`array` itself, unless it holds a bool that is stored as neither 0 nor 1."""
    if array.dtype == np.bool_ and (stored := array.view(np.uint8)).max(initial=0) > 1:
        return stored.astype(np.bool_)
    return array
