"""The float32 tile, through `dense.product`. Small integers make every sum exact, so results must be equal."""

import numpy as np
import pytest
from guarded import run_guarded, scattered, step

from bbrt.chain_functions import Function
from bbrt.compiler.primitives.epilogue_steps import Activation
from bbrt.errors import RunError
from bbrt.kernels.products.tile import PANEL

NO_ADDEND = np.zeros((), np.float32)


def integers(random, *shape):
    return random.integers(-4, 5, shape).astype(np.float32)


def dense(x, weights, bias, addend=NO_ADDEND, clamp=(-np.inf, np.inf), extra=(), steps=(), gap=0):
    depth, columns = weights.shape
    padding = -columns % PANEL
    panels = np.pad(weights, [(0, 0), (0, padding)]).reshape(depth, (columns + padding) // PANEL, PANEL)
    output = np.empty((*x.shape[:-1], columns + gap), np.float32)[..., :columns]
    inputs = dict(x=x, weights=panels.transpose(1, 0, 2).copy(), bias=np.pad(bias, (0, padding)), addend=addend)
    return run_guarded(
        "dense.product", output, **inputs, activation=Activation(*clamp), chain_inputs=extra, chain_steps=steps
    )


@pytest.mark.parametrize("rows", [*range(14), 19, 47, 97, 159, 200])
def test_every_tile_shape(rows):
    random = np.random.default_rng(rows)
    for columns in [0, 1, 3, 4, 8, 9, 16, 17, 31, 32, 40, 48, 63, 64, 65, 100, 128, 129, 200]:
        depth = random.choice([0, 1, 3, 4, 5, 18])
        x, weights, bias = integers(random, rows, depth), integers(random, depth, columns), integers(random, columns)
        np.testing.assert_array_equal(dense(x, weights, bias, gap=columns % 3), x @ weights + bias)


@pytest.mark.parametrize("depth", [127, 129, 193, 257, 385, 1030])
@pytest.mark.parametrize(("rows", "columns"), [(1, 150), (5, 70), (7, 33), (50, 81)])
def test_addend_and_clamp_apply_once_however_the_depth_is_cut(rows, depth, columns):
    random = np.random.default_rng(depth)
    x, weights, bias = integers(random, rows, depth), integers(random, depth, columns), integers(random, columns)
    addend = integers(random, rows, columns + 5)[:, :columns]
    expected = np.clip(x @ weights + bias + addend, -20, 35)
    np.testing.assert_array_equal(dense(x, weights, bias, addend, (-20.0, 35.0)), expected)


def test_rows_may_lie_anywhere():
    random = np.random.default_rng(0)
    x, weights, bias = integers(random, 3, 5, 7, 9), integers(random, 9, 21), integers(random, 21)
    for _ in range(5):
        np.testing.assert_array_equal(dense(scattered(x, random, 1), weights, bias), x @ weights + bias)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 7), (20, 64), (170, 131), (2, 700)])
def test_chain_runs_after_the_clamp(rows, columns):
    random = np.random.default_rng(0)
    x, weights, bias = integers(random, rows, 6), integers(random, 6, columns), integers(random, columns)
    by_column, by_row = integers(random, columns), integers(random, rows, 1)
    steps = [step(Function.MULTIPLY, np.float32, 3, 2, 0), step(Function.SUBTRACT, np.float32, 2, 3, 1)]
    result = dense(x, weights, bias, clamp=(0.0, np.inf), extra=[by_column, by_row], steps=steps, gap=2)
    np.testing.assert_array_equal(result, np.maximum(x @ weights + bias, 0) * by_column - by_row)


def test_clamp_keeps_nan():
    x = np.array([[np.nan], [np.inf], [-np.inf]], np.float32)
    result = dense(x, np.ones((1, 1), np.float32), np.zeros(1, np.float32), clamp=(0.0, 6.0))
    np.testing.assert_array_equal(result, [[np.nan], [6], [0]])


def test_a_row_does_not_depend_on_its_neighbours():
    random = np.random.default_rng(0)
    x, weights, bias = (random.standard_normal(shape, np.float32) for shape in [(40, 500), (500, 70), 70])
    whole = dense(x, weights, bias)
    for rows in (1, 2, 7):
        np.testing.assert_array_equal(dense(x[:rows], weights, bias), whole[:rows])


def test_weights_of_another_depth_are_refused():
    with pytest.raises(RunError, match="do not agree"):
        dense(np.ones((2, 3), np.float32), np.ones((4, 5), np.float32), np.ones(5, np.float32))
