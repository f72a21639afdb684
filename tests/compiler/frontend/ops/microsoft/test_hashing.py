import numpy as np
import pytest
from microsoft_support import compare
from support import normal


@pytest.mark.parametrize("attributes", [{}, {"seed": 42, "positive": 0}, {"seed": -1}])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64])
def test_murmur_of_numbers(dtype, attributes):
    x = normal(3, 3000, dtype=np.float64) * 1e8
    x = x.astype(dtype) if np.dtype(dtype).kind == "f" else (x * 1e9).astype(np.int64).astype(dtype)
    assert compare("MurmurHash3", [x], **attributes) == ["murmur.hash"]


@pytest.mark.parametrize("attributes", [{}, {"seed": 2**32 - 5, "positive": 0}])
def test_murmur_of_strings(attributes):
    strings = np.array([["", "a", "ab", "abc"], ["abcd", "naïve", "日本語", "a long sentence " * 9]], object)
    compare("MurmurHash3", [strings], **attributes)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("given", ["", "p", "oe", "pes", "s"])
@pytest.mark.parametrize("tokens", [1, 12])
def test_ngram_hashes(tokens, given, dtype):
    random = np.random.default_rng(0)
    ids, past = (random.integers(5, size=(3, count), dtype=dtype) for count in (tokens, 3))
    segments = np.cumsum(random.random(ids.shape) < 0.3, 1, np.int32)
    optional = {"p": past, "o": np.arange(6, dtype=dtype) * 100, "e": dtype(2), "s": segments}
    inputs = [ids, random.integers(np.iinfo(dtype).max, size=4, dtype=dtype), dtype([11, 13, 17, 19, 23, 29])]
    inputs += [array if letter in given else None for letter, array in optional.items()]
    attributes = {"max_ngram_size": 4, "n_head_per_ngram": 2, "pad_id": 7, "reset_on_eos": int("p" in given)}
    compare("NGramHashMapping", inputs, constants=[1, 2], outputs=2, **attributes)
