import zlib

import numpy as np
import pytest

from bbrt.kernels.base.checksum import crc32
from bbrt.kernels.base.digest import KEY_BYTES, shorten

DATA = np.random.default_rng(0).integers(0, 256, 200_000, np.uint8)
KEY = np.random.default_rng(1).bytes(KEY_BYTES)


@pytest.mark.parametrize("start", [0, 1, 16, 63])
def test_the_checksum_is_zlibs(start):
    rounds = [300 * vector * count + extra for vector in (16, 32, 64) for count in (1, 2, 3) for extra in (-1, 0, 63)]
    for size in [*range(20), *rounds, len(DATA)]:
        piece = DATA[start : start + size]
        assert crc32(piece) == zlib.crc32(piece)
        assert crc32(piece, 0xFEDCBA98) == zlib.crc32(piece, 0xFEDCBA98)


@pytest.mark.parametrize("size", [0, 1, 4095, 4096, 100_001])
def test_shortening_is_nh(size):
    padded = np.concatenate([DATA[1 : 1 + size], np.zeros(-size % 4096, np.uint8)])
    words, key = padded.view("<u4").reshape(-1, 2, 512), np.frombuffer(KEY, "<u4")
    sums = [(words + key[shift:][:1024].reshape(2, 512)).astype(np.uint64).prod(1).sum(1) for shift in (0, 1)]
    assert shorten(DATA[1 : 1 + size], KEY) == np.stack(sums, 1).tobytes()


def test_what_would_be_misread_is_refused():
    for call in (lambda: crc32(DATA[::2]), lambda: shorten(DATA[::2], KEY), lambda: shorten(DATA, KEY[1:])):
        with pytest.raises(ValueError, match="not contiguous"):
            call()
