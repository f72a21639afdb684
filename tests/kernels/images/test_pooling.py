import itertools

import numpy as np
import pytest
from guarded import run_guarded, step

from bbrt.chain_functions import Function
from bbrt.compiler.primitives.windows import Window
from bbrt.errors import RunError
from bbrt.reduction_kinds import Pooling


def taps(x, windows, outputs, padding, beyond):
    """Every tap of every window, stacked on a new first axis. Windows may pass the padding's end."""
    x = np.pad(x, [(0, 0), *[window[3:] for window in windows], (0, 0)], constant_values=padding)
    x = np.pad(x, [(0, 0), *[(0, 20)] * len(windows), (0, 0)], constant_values=beyond)
    places = [
        [slice(tap * dilation, tap * dilation + (count - 1) * stride + 1, stride) for tap in range(size)]
        for (size, stride, dilation, _, _), count in zip(windows, outputs)
    ]
    return np.stack([x[:, *place] for place in itertools.product(*places)])


def random_cases(dtype, count):
    random = np.random.default_rng(0)
    for _ in range(count):
        rank = random.integers(1, 4)
        sizes = [*random.integers(1, 6, rank - 1), random.choice([1, 4, 9, 40, 150] if rank < 3 else [1, 4, 9])]
        windows = [(*random.integers(1, [5, 4, 3]), *random.integers(0, 3, 2)) for _ in sizes]
        outputs = [
            max(-(-(length + before + after - (size - 1) * dilation - 1) // stride) + 1, 1)
            for length, (size, stride, dilation, before, after) in zip(sizes, windows)
        ]
        channels = random.choice([1, 1, 2, 3, 5, 8, 16, 19, 70] if rank < 3 else [1, 3, 17])
        yield random.integers(-9, 10, (2, *sizes, channels)).astype(dtype), windows, outputs


def pool(kind, x, windows, outputs, first_axis=1, **chain):
    y = np.zeros((len(x), *outputs, x.shape[-1]), x.dtype)
    windows = [Window(*window) for window in windows]
    return run_guarded("pooling.pool", y, x=x, kind=kind, first_axis=first_axis, windows=windows, **chain)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_windows(dtype):
    for x, windows, outputs in random_cases(dtype, 80):
        total = taps(x, windows, outputs, 0, 0).sum(0)
        np.testing.assert_array_equal(pool(Pooling.TOTAL, x, windows, outputs), total)
        for kind in (Pooling.AVERAGE, Pooling.AVERAGE_WITH_PADDING):
            counts = taps(np.ones_like(x), windows, outputs, kind == Pooling.AVERAGE_WITH_PADDING, 0).sum(0)
            np.testing.assert_array_equal(pool(kind, x, windows, outputs), total / np.maximum(counts, 1))
        x.flat[::97] = np.nan
        largest = taps(x, windows, outputs, -np.inf, -np.inf).max(0)
        np.testing.assert_array_equal(pool(Pooling.LARGEST, x, windows, outputs), largest)


@pytest.mark.parametrize("order", ["C", "F"])
def test_indices_name_the_first_maximum(order):
    for x, windows, outputs in random_cases(np.float32, 40):
        area = np.prod(x.shape[1:-1])
        images = np.arange(len(x) * x.shape[-1]).reshape(len(x), *[1] * len(windows), -1)
        places = images * area + np.arange(area).reshape(x.shape[1:-1], order=order)[..., None]
        values = taps(x, windows, outputs, -np.inf, -np.inf)
        expected = np.take_along_axis(taps(places, windows, outputs, -1, -1), values.argmax(0)[None], 0)[0]
        parameters = dict(column_major=order == "F", first_axis=1, windows=[Window(*window) for window in windows])
        actual = run_guarded("pooling.indices", expected, x=x, peaks=values.max(0), **parameters)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("channels", [1, 3, 40])
def test_long_lines_with_an_epilogue(channels):
    x = np.random.default_rng(1).normal(size=(1, 9001, channels)).astype(np.float32)
    expected = -taps(x, [(3, 2, 1, 1, 1)], [4501], -np.inf, -np.inf).max(0)
    steps = [step(Function.NEGATIVE, np.float32, 0, 0)]
    np.testing.assert_array_equal(pool(Pooling.LARGEST, x, [(3, 2, 1, 1, 1)], [4501], chain_steps=steps), expected)


def test_empty_tensors():
    assert pool(Pooling.LARGEST, np.zeros((0, 4, 2)), [(2, 1, 1, 0, 0)], [3]).shape == (0, 3, 2)
    assert pool(Pooling.TOTAL, np.zeros((1, 0, 1)), [(2, 1, 1, 1, 1)], [1]).tolist() == [[[0]]]


@pytest.mark.parametrize(
    "change",
    [
        dict(kind=9),
        dict(first_axis=0),
        dict(first_axis=3),
        dict(windows=[]),
        dict(windows=[Window(2)] * 3),
        dict(windows=[Window(0)]),
        dict(windows=[Window(2, stride=0)]),
        dict(windows=[Window(2, before=-1)]),
    ],
)
def test_refuses_bad_parameters(change):
    with pytest.raises(RunError, match="do not agree"):
        pool(x=np.zeros((1, 4, 2)), outputs=[3], **dict(kind=Pooling.LARGEST, windows=[Window(2)]) | change)
