import numpy as np
import pytest
from guarded import run_guarded, scattered

from bbrt.errors import RunError
from bbrt.reduction_kinds import Reduction

TYPES = [np.float32, np.float64, np.int32, np.int64, np.uint64]
SIZES = [1, 1, 2, 3, 4, 7, 15, 16, 17, 33, 64, 65, 130, 1030]


def fold(kind, x, axes, centres=None, random=None):
    y = np.zeros([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.dtype)
    return fold_into(scattered(y, random) if random else y, kind, x, centres)


def fold_into(y, kind, x, centres=None):
    if centres is None:
        return run_guarded("reduce.fold", y, x=x, kind=kind)
    return run_guarded("reduce.centred", y, x=x, centres=centres, kind=kind)


def search(kind, x, axis, last=False):
    return run_guarded(
        "reduce.search", np.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), np.int64), x=x, kind=kind, last=last
    )


def random_tensors(random, dtype, count, sizes=SIZES):
    """Small whole numbers, so that sums are exact in any order. Some are dense, some scattered and some broadcast."""
    for _ in range(count):
        shape = tuple(random.choice(sizes, random.integers(0, 5)))
        if np.prod(shape) <= 70_000:
            stored = [1 if random.random() < 0.1 else size for size in shape]
            x = np.asarray(random.integers(0 if dtype is np.uint64 else -9, 10, stored), dtype)
            yield np.broadcast_to(scattered(x, random) if random.random() < 0.6 else x, shape)


@pytest.mark.parametrize("dtype", TYPES)
def test_any_axes_at_any_strides(dtype):
    random = np.random.default_rng(0)
    low, high = (-np.inf, np.inf) if np.dtype(dtype).kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for x in random_tensors(random, dtype, 120, [0, *SIZES]):
        axes = tuple(axis for axis in range(x.ndim) if random.random() < 0.5)
        expectations = {
            Reduction.SUM: x.sum(axes, keepdims=True),
            Reduction.MAXIMUM: x.max(axes, keepdims=True, initial=low),
            Reduction.MINIMUM: x.min(axes, keepdims=True, initial=high),
            Reduction.SUM_OF_MAGNITUDES: abs(x).sum(axes, keepdims=True),
            Reduction.SUM_OF_SQUARES: (x * x).sum(axes, keepdims=True),
        }
        for kind, expected in expectations.items():
            np.testing.assert_array_equal(fold(kind, x, axes, random=random), expected, err_msg=kind.name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_means_and_sums_about_a_centre(dtype):
    random = np.random.default_rng(1)
    for x in random_tensors(random, dtype, 100):
        axes = tuple(axis for axis in range(x.ndim) if random.random() < 0.5)
        centre = scattered(np.asarray(x.max(axes, keepdims=True)), random)
        offsets = x.astype(float) - centre
        for actual, expected in [
            (fold(Reduction.MEAN, x, axes), x.mean(axes, float, keepdims=True)),
            (fold(Reduction.VARIANCE, x, axes, centre), (offsets**2).mean(axes, keepdims=True)),
            (fold(Reduction.SUM_OF_EXPONENTIALS, x, axes, centre), np.exp(offsets).sum(axes, keepdims=True)),
        ]:
            np.testing.assert_allclose(
                actual, expected, rtol=20 * np.finfo(dtype).eps * (1 if dtype is np.float32 else 99)
            )


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_products(dtype, axes):
    x = np.ones((700, 131), dtype)
    x.flat[::4001] = 2
    np.testing.assert_array_equal(fold(Reduction.PRODUCT, x, axes), x.prod(axes, keepdims=True))
    np.testing.assert_array_equal(fold(Reduction.PRODUCT, x[:0], axes), x[:0].prod(axes, keepdims=True))


def test_integer_means_truncate():
    assert fold(Reduction.MEAN, np.int32([[-3, -4], [3, 4]]), [1]).tolist() == [[-3], [3]]
    assert fold(Reduction.MEAN, np.uint64([2**64 - 2, 0]), [0]).tolist() == [2**63 - 1]
    assert fold(Reduction.MEAN, np.int64([]), [0]).tolist() == [0]


@pytest.mark.parametrize(
    ("shape", "axes"), [((2_000_003,), (0,)), ((500_001, 3), (0,)), ((20_001, 100), (0,)), ((200_001, 2, 3), (0, 2))]
)
def test_long_sums_stay_accurate(shape, axes):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(fold(Reduction.MEAN, x, axes), 0.1, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", [Reduction.MAXIMUM, Reduction.MINIMUM, Reduction.SUM])
def test_nan_propagates_from_every_place(dtype, kind):
    x = np.where(np.eye(85, 86), np.nan, 1).astype(dtype)
    assert np.isnan(fold(kind, x, [1])).all()
    assert np.isnan(fold(kind, x, [0])).ravel().tolist() == [True] * 85 + [False]


@pytest.mark.parametrize("dtype", TYPES)
def test_search(dtype):
    random = np.random.default_rng(2)
    for x in random_tensors(random, dtype, 80):
        if x.dtype.kind == "f" and random.random() < 0.3:
            x = np.where(x == 3, np.nan, x)
        for axis in range(x.ndim):
            for kind, reference in [(Reduction.MAXIMUM, np.argmax), (Reduction.MINIMUM, np.argmin)]:
                np.testing.assert_array_equal(search(kind, x, axis), reference(x, axis, keepdims=True))
                last = x.shape[axis] - 1 - reference(np.flip(x, axis), axis, keepdims=True)
                np.testing.assert_array_equal(search(kind, x, axis, last=True), last)


def test_search_refuses_an_empty_axis():
    with pytest.raises(RunError, match="an empty axis"):
        search(Reduction.MAXIMUM, np.zeros((2, 0), np.float32), 1)


@pytest.mark.parametrize(
    ("inputs", "output", "kind"),
    [
        ([(4, 3)], (2, 3), Reduction.SUM),
        ([(4, 3)], (3,), Reduction.SUM),
        ([(4, 3)], (1, 3), Reduction.VARIANCE),
        ([(4, 3), (1, 2)], (1, 3), Reduction.VARIANCE),
        ([(4, 3), (1, 3)], (1, 3), Reduction.SUM),
        ([(4, 3)], (1, 3), 99),
    ],
)
def test_refuses_operands_that_disagree(inputs, output, kind):
    with pytest.raises(RunError, match="do not agree"):
        fold_into(np.zeros(output), kind, *map(np.zeros, inputs))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(169, 1000), (40, 70), (500, 1030)])
def test_equal_columns_give_equal_sums(dtype, shape):
    column = np.random.default_rng(0).random((shape[0], 1), dtype)
    assert len(np.unique(fold(Reduction.SUM, np.repeat(column, shape[1], axis=1), [0]))) == 1
