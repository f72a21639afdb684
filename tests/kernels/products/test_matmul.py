"""Products of run-time operands. Small integers make every sum exact, so results must be equal."""

import subprocess
import sys

import numpy as np
import pytest
from guarded import run_guarded, scattered, step

from bbrt.chain_functions import Function
from bbrt.errors import RunError

SIZES = [
    (0, 3, 2), (2, 0, 3), (2, 3, 0), (1, 1, 1), (3, 3, 3), (4, 4, 4), (1, 40, 1), (1, 9000, 1), (1, 1, 70), (70, 1, 1),
    (70, 1, 70), (1, 37, 115), (2, 70, 600), (3, 17, 33), (4, 4200, 18), (131, 45, 1), (70, 33, 3), (300, 3, 3),
    (5, 5, 5), (64, 64, 64), (65, 64, 64), (7, 500, 9), (250, 20, 530), (67, 259, 83),
]  # fmt: skip


def product(a, b, output=None, extra=(), steps=()):
    output = np.empty_like(a @ b) if output is None else output
    return run_guarded("matmul.product", output, a=a, b=b, chain_inputs=extra, chain_steps=steps)


def integers(random, dtype, *shape):
    return random.integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint64"])
@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_every_route_and_layout(dtype, rows, depth, columns):
    random = np.random.default_rng(depth)
    a, b = integers(random, dtype, rows, depth), integers(random, dtype, depth, columns)
    expected = a @ b
    for a_order, b_order in ["CC", "CF", "FC", "FF"]:
        np.testing.assert_array_equal(product(a.copy(a_order), b.copy(b_order), expected), expected)
    np.testing.assert_array_equal(product(*(scattered(array, random) for array in (a, b, expected))), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 2, 2), (2, 9, 20), (70, 40, 2), (9, 9, 9), (70, 5, 70)])
def test_batches_broadcast_and_a_chain_follows(dtype, rows, depth, columns):
    random = np.random.default_rng(0)
    a, b = integers(random, dtype, 2, 1, 3, rows, depth), integers(random, dtype, 1, 2, 3, depth, columns)
    offset = integers(random, dtype, 3, 1, columns)
    result = product(scattered(a, random), b, extra=[offset], steps=[step(Function.ADD, dtype, 1, 1, 0)])
    np.testing.assert_array_equal(result, a @ b + offset)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 50, 40), (40, 50, 1), (20, 20, 20), (80, 80, 80)])
def test_operands_may_repeat_one_element(rows, depth, columns):
    random = np.random.default_rng(0)
    for a_shape, b_shape in [((rows, 1), (depth, 1)), ((1, depth), (1, columns)), ((1, 1), (1, 1))]:
        a = np.broadcast_to(integers(random, "float32", *a_shape), (rows, depth))
        b = np.broadcast_to(integers(random, "float32", *b_shape), (depth, columns))
        np.testing.assert_array_equal(product(a, b), a @ b)


def test_integers_wrap():
    a = np.full((1, 2), 2**30, np.int32)
    assert product(a, np.array([[1], [1]], np.int32)) == -(2**31)


def test_unequal_depths_are_named():
    with pytest.raises(RunError, match="rows of 3 elements by columns of 4"):
        product(np.ones((2, 3)), np.ones((4, 5)), np.ones((2, 5)))


WATCH_THREADS = """
import os, time
import numpy as np
from bbrt.runtime.direct import run_kernel

def turns_of_other_threads():
    paths = [f"/proc/self/task/{task}/schedstat" for task in os.listdir("/proc/self/task") if int(task) != os.getpid()]
    return [open(path).read() for path in paths]

before = None
while before != (before := turns_of_other_threads()):  # BLAS's threads spin for a while after they start
    time.sleep(0.2)
for element, dtype in [(1, np.float32), (11, np.float64)]:
    for rows, depth, columns in [(64, 64, 64), (300, 300, 300), (1, 3000, 300), (300, 3000, 1), (1, 50000, 1)]:
        a, b, y = np.ones((rows, depth), dtype), np.ones((depth, columns), dtype), np.empty((rows, columns), dtype)
        for other in [b, a.T][: 1 + (rows == columns)]:
            run_kernel("matmul.product", [(element, a), (element, other)], [(element, y)], [])
            assert (y == depth).all()
assert turns_of_other_threads() == before
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_blas_stays_on_the_calling_thread():
    subprocess.run([sys.executable, "-c", WATCH_THREADS], check=True, timeout=120)
