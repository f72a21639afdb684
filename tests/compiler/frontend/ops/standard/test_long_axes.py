"""An input's axis is under 2**31, but a reshaped one need not be."""

import numpy as np
import pytest
from support import parse, with_constants

import bbrt

G = 2**31


@pytest.fixture(scope="module")
def x():
    """Pages that are never written take no memory."""
    flat = np.zeros(2 * G + 2**16, np.uint8)
    for start in 0, G - 128, 2 * G - 128, flat.size - 256:
        flat[start : start + 256] = np.arange(256) + start % 251
    return flat.reshape(-1, 2**16)


def models(x, nodes, **numbers):
    """With fixed and open sizes, and with the numbers stored and fed."""
    arrays = {name: np.array([number]) for name, number in numbers.items()}
    for sizes in f"{len(x)}, {x.shape[1]}", "h, w":
        for stored, fed in (arrays, {}), ({}, arrays):
            ports = "".join(f", int64[1] {name}" for name in fed)
            model = parse(f"(uint8[{sizes}] x{ports}) => (y) {{ flat = Reshape(x, all) {nodes} }}")
            yield bbrt.compile(with_constants(model, all=[-1], zero=[0], **stored)), {"x": x, **fed}


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [
        (G + 5, G + 9, 1),
        (G - 1, G + 3, 1),
        (G - 3, G, 1),
        (2 * G + 1, 2 * G + 9, 2),
        (-G - 2**16 - 3, -G - 2**16 + 3, 1),
        (G + 9, G - 4, -1),
        (3, 2**63 - 1, G + 7),
        (2 * G + 9, -(2**63), -G - 1),
        (7, 2**63 - 1, 2**63 - 1),
        (3 * G, 4 * G, 1),
    ],
)
def test_slice(x, start, end, step):
    for model, feed in models(x, "y = Slice(flat, start, end, zero, step)", start=start, end=end, step=step):
        np.testing.assert_array_equal(model(**feed), x.reshape(-1)[start:end:step])


def test_gather_and_split(x):
    for model, feed in models(x, "y = Gather(flat, at)", at=2 * G + 5):
        assert model(**feed) == x.flat[2 * G + 5]
    nodes = "sizes = Concat<axis = 0>(first, rest) most, y = Split(flat, sizes)"
    for model, feed in models(x, nodes, first=x.size - 9, rest=9):
        np.testing.assert_array_equal(model(**feed), x[-1, -9:])


def test_a_diagonal_past_int32():
    model = parse("(float[2, 3] x, int64 k) => (a, b) { a = Trilu(x, k) b = Trilu<upper = 0>(x, k) }")
    for k in 2 * G, 2**63 - 1, -2 * G, -(2**63):
        upper, lower = bbrt.compile(model)(np.ones((2, 3), "f"), k)
        assert (upper.sum(), lower.sum()) == ((0, 6) if k > 0 else (6, 0))
