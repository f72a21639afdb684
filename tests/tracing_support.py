"""Compares traced functions with NumPy, with ONNX Runtime, with finite differences and with loops."""

import numpy as np
import onnx
from support import assert_close, peer

import bbrt
from bbrt.tracing.bundles import leaves, leaves_like, map_leaves
from bbrt.tracing.specs import Spec, spec_of


def open_type(array):
    """Each axis longer than 1 is named after its size."""
    return Spec(spec_of(array).element, tuple(f"n{size}" if size > 1 else size for size in np.shape(array)))


def same(found, expected, tolerance=1e-5):
    for result, wanted in zip(leaves_like(expected, found), leaves(expected), strict=True):
        assert_close(result, wanted, tolerance)


def run_traced(function, arrays, open_axes=False):
    """The checked model, its feed and its results."""
    model = bbrt.trace(function, *(map_leaves(open_type, arrays) if open_axes else arrays))
    onnx.checker.check_model(model, full_check=True)
    feed = {port.name: np.asarray(array) for port, array in zip(model.graph.input, leaves(arrays), strict=True)}
    return model, feed, list(bbrt.compile(model).run(feed).values())


def like_numpy(function, *arrays, expected=None, open_axes=(False, True), with_peer=True, tolerance=1e-5):
    with np.errstate(all="ignore"):
        expected = leaves(function(*arrays) if expected is None else expected)
    for each in open_axes:
        model, feed, found = run_traced(function, arrays, each)
        same(found, expected, tolerance)
    if with_peer:
        same(peer(model, feed), expected, tolerance)


def check_gradient(function, *arrays, open_axes=False, step=1e-6, tolerance=1e-6):
    """Compares the gradient of a random projection of the results with central differences along random directions."""
    random = np.random.default_rng(0)
    forward = bbrt.jit(function)
    weights = [random.standard_normal(y.shape).astype(y.dtype) for y in leaves(forward(*arrays))]

    def projected(results):
        return sum((y * weight).sum() for y, weight in zip(leaves(results), weights))

    def gradients(*inputs):
        return bbrt.grad(lambda inputs: projected(function(*inputs)))(inputs)

    _, _, found = run_traced(gradients, arrays, open_axes)
    for index, (x, gradient) in enumerate(zip(arrays, found, strict=True)):
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        for _ in range(2):
            direction = random.standard_normal(x.shape).astype(x.dtype)
            ends = [forward(*arrays[:index], x + sign * step * direction, *arrays[index + 1 :]) for sign in (1, -1)]
            expected = (projected(ends[0]) - projected(ends[1])) / (2 * step)
            scale = 1 + np.linalg.norm(gradient)
            np.testing.assert_allclose((gradient * direction).sum(), expected, rtol=0, atol=tolerance * scale)


def check_vmap(function, *arrays, looped=False, tolerance=1e-5):
    """Compares with a plain loop, mapping over each argument alone and over all."""
    forward = bbrt.jit(function)
    for mapped in dict.fromkeys([*((index,) for index in range(len(arrays))), tuple(range(len(arrays)))]):
        entries = [[x * scale if index in mapped else x for index, x in enumerate(arrays)] for scale in (1, 0.75, 1.25)]
        stacks = [np.stack(column) if index in mapped else column[0] for index, column in enumerate(zip(*entries))]
        batched = bbrt.jit(bbrt.vmap(function, [0 if index in mapped else None for index in range(len(arrays))]))
        expected = map_leaves(lambda *results: np.stack(results), *(forward(*entry) for entry in entries))
        same(batched(*stacks), expected, tolerance)
        assert looped or "loop" not in next(iter(batched.compiled.values()))[0].program.kernels
