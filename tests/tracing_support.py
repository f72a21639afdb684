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
