import numpy as np
import pytest
from guarded import run_guarded

from bbrt.kernels.classical.murmur import hash_bytes


def test_known_hashes():
    assert [hash_bytes(b"", 0), hash_bytes(b"", 1), hash_bytes(b"foo", 0)] == [0, 0x514E28B7, 0xF6A5C420]


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
@pytest.mark.parametrize("count", [0, 1, 37, 9000])
def test_elements_are_hashed_as_their_bytes(count, dtype):
    x = np.arange(-5, count - 5).astype(dtype)
    found = run_guarded("murmur.hash", np.empty(count, np.uint32), x=x, seed=7)
    assert found.tolist() == [hash_bytes(number.tobytes(), 7) for number in x]
