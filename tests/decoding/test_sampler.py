import numpy as np
import pytest

import bbrt
from bbrt.decoding.sampling import Sampler

CHANCES = np.array([0.1, 0.4, 0.001, 0.3, 0.199])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "kept"),
    [
        (1, None, None, [0, 1, 2, 3, 4]),
        (0.5, 9, 1, [0, 1, 2, 3, 4]),
        (2, 2, None, [1, 3]),
        (1, None, 0.75, [1, 3, 4]),
        (1, 3, 0.75, [1, 3]),
        (1, None, 1e-9, [1]),
        (1e-300, None, 0.5, [1]),
    ],
)
def test_frequencies(temperature, top_k, top_p, kept):
    sampler, logits = Sampler(temperature, top_k, top_p, 0), np.float32([*np.log(CHANCES), -np.inf])
    counts = np.bincount([sampler.choose(logits) for _ in range(2000)], minlength=6)
    weights = (CHANCES[kept] / CHANCES.max()) ** (1 / temperature)
    assert counts[kept].sum() == 2000
    np.testing.assert_allclose(counts[kept] / 2000, weights / weights.sum(), atol=0.035)  # three standard deviations


def test_a_nan_is_not_taken_for_a_token():
    with pytest.raises(bbrt.RunError, match="nan"):
        Sampler(0, None, None, None).choose(np.float32([1, np.nan, 2]))


def test_ties_in_a_large_vocabulary():
    logits = np.full(1000, -50, np.float32)
    logits[[3, 300, 301, 999]] = 1
    for top_p, expected in [(None, {3, 300, 301, 999}), (0.7, {3, 300, 301})]:
        sampler = Sampler(1, None, top_p, 0)
        assert {sampler.choose(logits) for _ in range(100)} == expected
