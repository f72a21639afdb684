"""Reductions, ArgMax, the softmax family and the losses."""

import ml_dtypes
import numpy as np
import pytest
from support import check, kernels_of, normal, parse, single

import bbrt

REDUCTIONS = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_axes_as_an_attribute_a_constant_or_an_input(name):
    x, axes = abs(normal(3, 4, 5)) + 0.5, np.int64([-1, 0])
    check(*single(f"Reduce{name}", [x], opset=11, open_axes=True, axes=[0, -1], keepdims=0))
    check(*single(f"Reduce{name}", [x, axes], constants=[1]))
    model, feed = single(f"Reduce{name}", [x, axes], keepdims=0)
    check(model, feed, feed | {"x1": np.int64([1, 2])})


@pytest.mark.parametrize("noop", [0, 1])
def test_axes_of_open_length(noop):
    model, feed = single("ReduceSum", [normal(2, 3, 4), np.int64([1])], open_axes=True, noop_with_empty_axes=noop)
    compiled = check(model, *(feed | {"x1": np.int64(axes)} for axes in ([1], [], [-1, 0])))
    for axes in ([3], [1, -2]):
        with pytest.raises(bbrt.Error, match="axes repeat, or are out of range"):
            compiled.run(feed | {"x1": np.int64(axes)})


def test_reducing_over_no_axes_still_squares():
    check(*single("ReduceSumSquare", [np.float32([-2, 3])], noop_with_empty_axes=1), expected=[np.float32([4, 9])])


@pytest.mark.parametrize(
    ("dtype", "lowest", "highest"),
    [(bool, 0, 1), (np.int8, -128, 127), (np.uint8, 0, 255), (np.uint32, 0, 2**32 - 1), (np.float16, -np.inf, np.inf)],
)
def test_an_empty_input_gives_its_own_type_s_identity(dtype, lowest, highest):
    for name, identity in [("ReduceMax", lowest), ("ReduceMin", highest)]:
        model, feed = single(name, [np.zeros(0, dtype)], open_axes=True)
        check(model, feed, expected=[np.array([identity], dtype)])
        check(model, {"x0": np.ones(2, dtype)}, expected=[np.ones(1, dtype)])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int32, np.uint32])
def test_a_mean_does_not_overflow_or_stall_in_a_narrow_type(dtype):
    value = 2**30 if np.dtype(dtype).kind in "iu" else 2**15
    check(*single("ReduceMean", [np.full(5000, value, dtype)]), expected=[np.array([value], dtype)])


def test_log_sum_exp_of_extremes():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]])
    expected = np.float32([1000 + np.log(2), -np.inf, np.inf, np.nan])
    check(*single("ReduceLogSumExp", [x, np.int64([1])], constants=[1], keepdims=0), expected=[expected])


@pytest.mark.parametrize("shape", [(1, 1_000_003), (30_000, 40)])
def test_one_large_sum_is_the_same_on_any_number_of_threads(shape):
    model, feed = single("ReduceSum", [normal(*shape), np.int64([np.argmax(shape)])], constants=[1])
    alone, shared = (bbrt.compile(model, threads=threads) for threads in (1, 3))
    expected = alone.run(feed)["y0"]
    np.testing.assert_allclose(expected, feed["x0"].sum(np.argmax(shape), float, keepdims=True), atol=5e-4)
    for _ in range(20):
        np.testing.assert_array_equal(shared.run(feed)["y0"], expected)


def test_a_product_of_sizes_costs_no_instruction():
    model = parse("(float[n, m] x) => (y) { s = Shape(x) p = ReduceProd(s) r = Reshape(x, p) y = Relu(r) }")
    assert kernels_of(check(model, {"x": normal(3, 4)})) == ["elementwise.chain"]


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int32])
def test_arg_extremes(name, dtype):
    x = abs(normal(3, 40, 5) * 2).round().astype(dtype)
    expected = 39 - getattr(np, name.lower())(x[:, ::-1], 1)
    check(*single(name, [x], open_axes=True, axis=-2, keepdims=0, select_last_index=1), expected=[expected])


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
def test_softmax_family(name, opset):
    for axis in (0, 1, 2):
        check(*single(name, [normal(3, 4, 19)], opset=opset, open_axes=True, axis=axis))


def test_softmax_follows_the_layout_and_takes_an_epilogue():
    model = parse("""(float[n, 5, 7] x) => (y) {
        t = Transpose<perm = [0, 2, 1]>(x) s = Softmax<axis = 1>(t) r = Sqrt(s) y = Transpose<perm = [0, 2, 1]>(r) }""")
    assert kernels_of(check(model, {"x": normal(2, 5, 7)})) == ["normalize.softmax"]


@pytest.mark.parametrize("name", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_losses(name, reduction):
    labels = np.int64([[0, 4, -100], [2, 2, 1]])
    for weights in (None, abs(normal(5))):
        model, feed = single(name, [normal(2, 5, 3), labels, weights], opset=13, reduction=reduction, ignore_index=-100)
        compiled = check(model, feed)
    with pytest.raises(bbrt.Error, match="index 5 is out of range"):
        compiled.run(feed | {"x1": np.where(labels == 4, 5, labels)})


def test_bad_axes_are_named():
    with pytest.raises(bbrt.ModelError, match="axis 2 is out of range"):
        bbrt.compile(single("ReduceMax", [normal(2, 3)], opset=13, axes=[2])[0])
    with pytest.raises(bbrt.Error, match="an empty axis"):
        model, feed = single("ArgMax", [normal(0, 3)], open_axes=True)
        bbrt.compile(model).run(feed)
