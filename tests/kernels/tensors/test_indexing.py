import numpy as np
import pytest
from guarded import run_guarded, scattered

from bbrt.errors import RunError
from bbrt.kernels.tensors.cumulative import OPERATIONS
from bbrt.kernels.tensors.gather import INDEXED
from bbrt.kernels.tensors.padding import MODES
from bbrt.kernels.tensors.scatter import REDUCTIONS

SIZED_TYPES = [np.uint8, np.int16, np.float32, np.int64, np.complex128]
REDUCERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scatter(table, indices, updates, follows, reduction):
    code = REDUCTIONS[reduction]
    return run_guarded(
        "scatter.update", table, table=table, indices=indices, updates=updates, follows=follows, reduction=code
    )


def scan(x, axis=0, operation="sum", exclusive=False, reverse=False):
    code = OPERATIONS[operation]
    return run_guarded("cumulative.scan", x, x=x, axis=axis, operation=code, exclusive=exclusive, reverse=reverse)


def numbers(random, shape, dtype):
    return random.integers(1, 100, shape).astype(dtype)


def random_lookup(random, dtype):
    """A table, indices, the kernel's parameters, the items' shape, and the same lookup as a NumPy index."""
    shape = tuple(random.choice([0, 1, 2, 3, 9, 17], random.integers(0, 4), p=[0.05, 0.15, 0.2, 0.2, 0.2, 0.2]))
    follows = [axis for axis in range(len(shape)) if random.random() < 0.6] + [INDEXED] * random.integers(0, 3)
    random.shuffle(follows)
    sizes = [random.integers(1, 6) if axis < 0 else shape[axis] + random.integers(0, 2) for axis in follows]
    limits = np.array([size for size, axis in zip(sizes, follows) if axis < 0], np.int64)
    varying = [size if random.random() < 0.5 else 1 for size in shape]
    indices = random.integers(-limits, limits, (*varying, len(limits))).astype(random.choice([np.int32, np.int64]))
    coordinates, grid = iter(np.moveaxis(indices, -1, 0)), np.indices(shape)
    key = [np.broadcast_to(next(coordinates), shape) if axis < 0 else grid[axis] for axis in follows]
    return numbers(random, [1, *sizes], dtype), indices, follows, shape, (np.zeros(shape, int), *key)


@pytest.mark.parametrize("dtype", SIZED_TYPES)
def test_take_matches_numpy_indexing(dtype):
    random = np.random.default_rng(0)
    for _ in range(100):
        table, indices, follows, shape, key = random_lookup(random, dtype)
        operands = dict(table=scattered(table[0, ...], random), indices=scattered(indices, random))
        found = run_guarded("gather.take", np.empty(shape, dtype), **operands, follows=follows)
        np.testing.assert_array_equal(found, table[key])


@pytest.mark.parametrize(("count", "width"), [(20000, 1), (700, 30), (3, 20000)])
def test_take_splits_many_indices_and_long_rows(count, width):
    random = np.random.default_rng(1)
    table, indices = random.random((5, width), np.float32), random.integers(-5, 5, count)
    found = run_guarded(
        "gather.take", table[indices], table=table, indices=indices[:, None, None], follows=[INDEXED, 1]
    )
    np.testing.assert_array_equal(found, table[indices])


@pytest.mark.parametrize("index", [3, -4, 2**63 - 1, -(2**63), 2**32])
def test_an_index_out_of_range_is_named(index):
    table, indices = np.zeros(3, np.float32), np.array([[0], [index], [1]])
    message = f"index {index} is out of range for an axis of size 3"
    with pytest.raises(RunError, match=message):
        run_guarded("gather.take", table, table=table, indices=indices, follows=[INDEXED])
    with pytest.raises(RunError, match=message):
        scatter(table, indices, table, [INDEXED], "none")
    with pytest.raises(RunError, match=message):
        run_guarded(
            "gather.packed_columns", table[:, None], table=np.zeros((1, 1, 16), np.float32), indices=indices, columns=3
        )


def test_packed_columns():
    matrix, indices = np.random.default_rng(2).random((48, 7), np.float32), np.array([[0, 39], [-1, 17]])
    panels = np.ascontiguousarray(matrix.reshape(3, 16, 7).transpose(0, 2, 1))
    found = run_guarded("gather.packed_columns", matrix[indices], table=panels, indices=indices, columns=40)
    np.testing.assert_array_equal(found, matrix[:40][indices])


@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [(dtype, "none") for dtype in SIZED_TYPES]
    + [(dtype, reduction) for dtype in (np.float32, np.float64, np.int32, np.uint64) for reduction in REDUCERS],
)
def test_scatter_applies_updates_in_order(dtype, reduction):
    random = np.random.default_rng(3)
    for _ in range(25):
        table, indices, follows, shape, key = random_lookup(random, dtype)
        updates, expected = numbers(random, shape, dtype), table.copy()
        with np.errstate(over="ignore"):
            if reduction in REDUCERS:
                REDUCERS[reduction].at(expected, key, updates)
            else:
                expected[key] = updates
        found = scatter(table[0, ...], scattered(indices, random), scattered(updates, random), follows, reduction)
        np.testing.assert_array_equal(found, expected[0])


@pytest.mark.parametrize("reduction", ["max", "min"])
def test_scatter_extremes_keep_nan(reduction):
    table, updates = np.float32([np.nan, 1]), np.float32([1, np.nan])
    assert np.isnan(scatter(table, np.array([[0], [1]]), updates, [INDEXED], reduction)).all()


def check_pad(x, amounts, mode):
    kept = x[tuple(slice(max(-before, 0), size - max(-after, 0)) for size, (before, after) in zip(x.shape, amounts))]
    expected = np.pad(kept, np.maximum(amounts, 0), mode, **({"constant_values": 101} if mode == "constant" else {}))
    like, before = np.empty(expected.shape, x.dtype), [before for before, _ in amounts]
    found = run_guarded("padding.pad", like, x=x, fill=x.dtype.type(101), mode=MODES[mode], before=before)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", SIZED_TYPES)
def test_pad_matches_numpy(dtype, mode):
    random = np.random.default_rng(4)
    for _ in range(40):
        shape = random.choice([1, 2, 3, 9], random.integers(1, 5))
        amounts = [random.integers(-((size - 1) // 2), 10, 2) * random.integers(0, 2) for size in shape]
        check_pad(scattered(numbers(random, shape, dtype), random, random.integers(0, len(shape) + 1)), amounts, mode)


@pytest.mark.parametrize("mode", MODES)
def test_pad_splits_long_lines(mode):
    check_pad(np.arange(20000, dtype=np.float32).reshape(2, -1), [(1, 0), (9000, 9001)], mode)


def test_only_a_constant_pads_an_empty_axis():
    empty = np.zeros((2, 0), np.float32)
    check_pad(empty, [(1, 0), (1, 2)], "constant")
    with pytest.raises(RunError, match="empty axis"):
        run_guarded(
            "padding.pad", np.empty((2, 2), np.float32), x=empty, fill=np.float32(0), mode=MODES["edge"], before=[0, 1]
        )


@pytest.mark.parametrize("count", [0, 1, 37, 20000])
def test_arange(count):
    found = run_guarded("positions.arange", np.empty(count, np.int64), start=2**40, step=-3)
    np.testing.assert_array_equal(found, 2**40 - 3 * np.arange(count))


@pytest.mark.parametrize("density", [0, 0.01, 0.5, 1])
@pytest.mark.parametrize("shape", [(0,), (1,), (70001,), (3, 0, 2), (900, 1), (5, 1, 7, 3, 11)])
def test_nonzero(shape, density):
    mask = np.random.default_rng(5).random(shape) < density
    expected = np.array(np.nonzero(mask), order="C")
    assert run_guarded("positions.count", np.empty(1, np.int64), x=mask) == mask.sum()
    np.testing.assert_array_equal(run_guarded("positions.nonzero", expected, x=mask), expected)


@pytest.mark.parametrize("columns", [2, 4])
def test_nonzero_refuses_an_output_of_the_wrong_size(columns):
    with pytest.raises(RunError, match="do not agree"):
        run_guarded("positions.nonzero", np.empty((1, columns), np.int64), x=np.ones(3, bool))


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "operation"),
    [
        (np.float32, "sum"),
        (np.float32, "log_sum_exp"),
        (np.float64, "product"),
        (np.int64, "sum"),
        (np.int64, "product"),
    ],
)
def test_running_totals(dtype, operation, reverse, exclusive):
    function = {"sum": np.add, "product": np.multiply, "log_sum_exp": np.logaddexp}[operation]
    for shape, axis in [((1,), 0), ((6, 19), 1), ((2, 5, 300), 1), ((3, 0), 0), ((4, 3), 0)]:
        x = numbers(np.random.default_rng(6), shape, dtype)
        expected = function.accumulate(np.moveaxis(x, axis, 0)[:: 1 - 2 * reverse])
        if exclusive:
            expected = np.concatenate([np.full_like(expected[:1], function.identity), expected[:-1]])
        found = scan(x, axis, operation, exclusive, reverse)
        np.testing.assert_allclose(found, np.moveaxis(expected[:: 1 - 2 * reverse], 0, axis), rtol=1e-6)


def test_a_long_running_sum_stays_accurate():
    x = np.full(1_000_000, 0.1, np.float32)
    assert scan(x)[-1] == pytest.approx(1e5, rel=1e-7)


@pytest.mark.parametrize("descending", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64, np.uint64])
def test_order_is_stable(dtype, descending):
    random = np.random.default_rng(7)
    sizes = [(0, 0), (5, 0), (1, 1), (17, 17), (45, 16), (160, 160), (999, 1), (999, 7), (999, 200), (999, 999)]
    for length, wanted in sizes:
        x = random.integers(0, 256, (5, length * np.dtype(dtype).itemsize), np.uint8).view(dtype)
        x[1] = random.integers(-3, 3, length).astype(dtype)
        x[2] = np.arange(length)
        x[4] = np.nan if x.dtype.kind == "f" else np.iinfo(dtype).max
        if x.dtype.kind == "f":
            x[3] = random.choice([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1], length)
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        expected = np.argsort(-ranks if descending else ranks, kind="stable")[:, :wanted]
        found = run_guarded("sorting.order", expected.copy(), x=scattered(x, random, 1), descending=descending)
        np.testing.assert_array_equal(found, expected)
