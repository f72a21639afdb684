import math
import zlib

import numpy as np
import pytest
from guarded import run_guarded

from bbrt.errors import RunError
from bbrt.kernels.tensors.random import DISTRIBUTIONS

UNIFORM, NORMAL = DISTRIBUTIONS["uniform"], DISTRIBUTIONS["normal"]


def draw(key, count, dtype, distribution, offset=0.0, scale=1.0):
    return run_guarded(
        "random.draw", np.empty(count, dtype), key=np.int64(key), distribution=distribution, offset=offset, scale=scale
    )


@pytest.mark.parametrize(("key", "counter", "expected"), [(0, 0, 0x99BA4EFE_6B200159), (-1, -1, 0xBB002BE7_1CB996FC)])
def test_threefry_gives_its_known_answers(key, counter, expected):
    found = run_guarded("random.derive_key", np.int64(0), key=np.int64(key), number=np.int64(~counter))
    assert found.view(np.uint64) == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("distribution", [UNIFORM, NORMAL])
def test_draws_follow_their_distribution(dtype, distribution):
    x = draw(1, 50_000, dtype, distribution)
    assert abs(np.corrcoef(x[:-64], x[64:])[0, 1]) < 0.02
    if distribution == NORMAL:
        x = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()])
    assert x.min() >= 0 and x.max() < 1
    assert np.abs(np.sort(x) - np.linspace(0, 1, x.size)).max() < 1.95 / math.sqrt(x.size)  # Kolmogorov, at 0.1%


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normal_numbers_are_the_transform_of_uniform_ones(dtype):
    first, second = draw(2, 12800, dtype, UNIFORM).astype(np.float64).reshape(-1, 2, 64).transpose(1, 0, 2)
    radius, angle = np.sqrt(-2 * np.log1p(-first)), (second - 0.5) * 2 * np.pi
    expected = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).ravel()
    np.testing.assert_allclose(draw(2, 12800, dtype, NORMAL), expected, rtol=0, atol=16 * np.finfo(dtype).eps)


def test_the_bits_are_the_same_on_every_instruction_set():
    draws = [draw(3, 5000, dtype, kind, 0.1, 1.7) for dtype in (np.float32, np.float64) for kind in (UNIFORM, NORMAL)]
    assert zlib.crc32(b"".join(x.tobytes() for x in draws)) == 3035570114


@pytest.mark.parametrize("count", [0, 1, 129])
def test_a_short_draw_starts_a_long_one(count):
    np.testing.assert_array_equal(draw(4, count, np.float32, NORMAL), draw(4, 300, np.float32, NORMAL)[:count])


@pytest.mark.parametrize("classes", [1, 3, 37])
def test_choose_inverts_the_cumulative_distribution(classes):
    random = np.random.default_rng(0)
    logits, uniform = random.normal(1000, 1, (2, classes)).astype(np.float32), random.random((2, 200))
    logits[:, :-1:2], uniform[:, 0] = -np.inf, 0
    totals = np.exp(logits.astype(np.float64) - 1000).cumsum(1)
    expected = np.array([np.searchsorted(row, u * row[-1], side="right") for row, u in zip(totals, uniform)])
    np.testing.assert_array_equal(run_guarded("random.choose", expected, logits=logits, uniform=uniform), expected)


@pytest.mark.parametrize("row", [[], [np.nan, 0], [-np.inf, -np.inf], [np.inf, 0]])
def test_choose_refuses_rows_that_are_no_distribution(row):
    with pytest.raises(RunError, match="no finite largest"):
        run_guarded("random.choose", np.empty((1, 1), np.int64), logits=np.float32([row]), uniform=np.zeros((1, 1)))
