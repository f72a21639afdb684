"""Assigning to the weights of an imported model."""

import copy

import numpy as np
import pytest
from support import assert_close, normal, parse, with_constants

import bbrt

X, W, B = normal(32, 4), normal(4, 3), normal(3)
TARGET = X @ normal(4, 3, seed=1) + 1


@pytest.fixture
def net():
    text = "(float[n, 4] x) => (float[n, 3] y) { p = MatMul(x, w) y = Add(p, b) }"
    return bbrt.from_onnx(with_constants(parse(text), w=W, b=B))


def assign_all(net, steps):
    net.weights = {name: weight - steps[name] for name, weight in net.weights.items()}


def assign_one_at_a_time(net, steps):
    for name, step in steps.items():
        net.weights = {name: (net.weights[name] - step).astype(np.float64)}


def change_in_place(net, steps):
    for name, step in steps.items():
        net.weights[name] -= step


def merge(net, steps):
    net.weights |= {name: weight - steps[name] for name, weight in net.weights.items()}


@pytest.mark.parametrize("update", [assign_all, assign_one_at_a_time, change_in_place, merge])
def test_training(net, update):
    traces = []

    def loss(weights):
        traces.append(None)
        net.weights = weights
        return ((net(X) - TARGET) ** 2).mean()

    predict, gradient = bbrt.jit(lambda x: net(x)), bbrt.jit(bbrt.grad(loss))
    assert_close(predict(X), X @ W + B)
    for _ in range(100):
        update(net, {name: 0.7 * slope for name, slope in gradient(net.weights).items()})
    for function in net, predict, bbrt.compile(bbrt.trace(net, X)):
        assert_close(function(X), TARGET, 1e-4)
    assert len(traces) <= 2  # the second is for float64


def test_a_jitted_function_that_reads_the_weights_sees_the_new_ones(net):
    gradient = bbrt.jit(lambda: bbrt.grad(lambda weights: (net(X, **weights) ** 2).sum())(net.weights)["b"])
    assert_close(gradient(), 2 * (X @ W + B).sum(0))
    net.weights["b"] = 2 * B
    assert_close(gradient(), 2 * (X @ W + 2 * B).sum(0))


def test_old_weights_can_be_kept_and_put_back(net):
    old, copied = net.weights, copy.deepcopy(net.weights)
    for kept in old, copied:
        net.weights = {"w": 0 * W}
        assert_close(net(X)[0], B)
        net.weights = kept
        assert_close(net(X), X @ W + B)


def test_an_assignment_inside_a_trace_ends_with_it(net):
    def with_bias(b):
        net.weights["b"] = b
        return net(X)

    assert_close(bbrt.jit(with_bias)(-B), X @ W - B)
    with pytest.raises(bbrt.TraceError, match="return it, and assign it outside"):
        bbrt.jit(lambda step: assign_all(net, {"w": step, "b": step}))(0.1)
    assert_close(net(X), X @ W + B)


def test_mistakes_change_nothing(net):
    for weights, words in [
        ({"b": -B, "v": W}, "no weight 'v'"),
        ({"b": -B, "w": W.T}, r"floats of shape \[4, 3\]"),
        ({"w": None}, "found object"),
        ([W, B], "must be a dict"),
    ]:
        with pytest.raises(bbrt.InputError, match=words):
            net.weights = weights
    assert_close(net(X), X @ W + B)
