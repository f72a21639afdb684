import numpy as np
import pytest
from support import check, kernels_of, normal, parse, single

import bbrt


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("constants", [(), (1,), (1, 2, 3)])
@pytest.mark.parametrize("pads", [[1, 2, 2, 0], [-1, 2, 2, -1], [-1, 0, -2, -3], [0, 0, 0, 0]])
def test_pad(mode, constants, pads):
    x, amounts = normal(5, 2, 6), np.array([pads[1::2], [0, 0], pads[::2]])
    kept = x[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in amounts)]
    expected = np.pad(kept, amounts.clip(0), mode, **({"constant_values": 7} if mode == "constant" else {}))
    inputs = [x, np.array(pads), np.float32(7), np.array([-1, 0])]
    check(*single("Pad", inputs, constants, mode=mode), expected=[expected])


def test_pad_with_attributes():
    check(*single("Pad", [normal(2, 3, dtype=np.float64)], opset=7, open_axes=True, pads=[0, 1, 2, 0], value=1.5))


def test_strings_are_padded_with_empty_ones():
    check(*single("Pad", [np.array(["a"], object), [1, 0]], [1]), expected=[np.array(["", "a"], object)])


@pytest.mark.parametrize("pads", [[-3, 4], [4, -3]])
@pytest.mark.parametrize("constants", [(), (1,)])
def test_one_side_may_crop_what_the_other_adds(pads, constants):
    check(*single("Pad", [normal(2), pads], constants), expected=[np.zeros(3, np.float32)])


def test_pad_follows_a_transpose():
    model = parse("""(float[n, h, w, 3] x) => (y) <int64[8] p = {0, 0, 1, 2, 0, 0, 2, 1}> {
        a = Transpose<perm = [0, 3, 1, 2]>(x) b = Pad<mode = "reflect">(a, p)
        y = Transpose<perm = [0, 2, 3, 1]>(b) }""")
    assert kernels_of(check(model, {"x": normal(2, 4, 5, 3)})) == ["padding.pad"]


@pytest.mark.parametrize("constants", [(), (1,)])
def test_center_crop_pad(constants):
    model, _ = single("CenterCropPad", [normal(1, 1), [4, 5]], constants)
    for axis in model.graph.input[0].type.tensor_type.shape.dim:
        axis.Clear()
    sizes = {} if constants else {"x1": np.array([4, 5])}
    check(model, *({"x0": normal(*shape)} | sizes for shape in [(7, 2), (1, 8), (4, 5), (6, 3)]))


@pytest.mark.parametrize("constants", [(), (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("dtype", [np.int16, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("bounds", [(1, 300, 2), (10, -4, -3), (3, 3, 1), (5, 0, 1), (0.5, 9, 1.25)])
def test_range(constants, dtype, bounds):
    check(*single("Range", list(np.array(bounds).astype(dtype)), constants))


def test_a_range_of_floats_keeps_its_formula():
    model = parse("""(float[n] x) => (y) <int64 i = {0}, float zero = {0}, float one = {1}> {
        s = Shape(x) n = Gather(s, i) f = Cast<to = 1>(n) y = Range(zero, f, one) }""")
    assert check(model, {"x": normal(70)}).outputs[0].shape == ("n",)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("constants", [(), (1, 2)])
def test_one_hot(axis, constants):
    check(*single("OneHot", [np.array([[0, 3, 4], [-1, -4, -5]]), 4, np.float32([2, 5])], constants, axis=axis))


def test_a_negative_class_is_out_of_range_before_opset_11():
    check(*single("OneHot", [[-1, 1], 2, [0, 1]], opset=9), expected=[np.array([[0, 0], [0, 1]])])


@pytest.mark.parametrize("k", [-(2**63), -2, 0, 1, 2**63 - 1])
def test_diagonals(k):
    x, near = normal(2, 3, 70), np.clip(k, -99, 99)
    check(*single("Trilu", [x, k]), expected=[np.triu(x, near)])
    check(*single("Trilu", [x, k], [1], open_axes=True, upper=0), expected=[np.tril(x, near)])
    check(*single("Trilu", [x.astype(np.complex128) * 1j, k]), expected=[np.triu(x.astype(np.complex128) * 1j, near)])
    check(*single("EyeLike", [x[0]], open_axes=True, k=k, dtype=9), expected=[np.eye(3, 70, near, bool)])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("constants", [(), (1,)])
def test_along_each_axis(axis, constants):
    x = (normal(3, 40, 5) * 3).round()
    check(*single("CumSum", [x.astype(np.int32), axis], constants, open_axes=True, exclusive=1, reverse=1))
    check(*single("TopK", [x, [2]], constants, outputs=2, axis=axis))
    check(*single("TopK", [x.astype(np.int64), [3]], constants, outputs=2, axis=axis, largest=0))


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("Pad", [normal(2), [-2, -1]], {}, "must not be negative"),
        ("Pad", [normal(2), [1, 1, 1]], {}, "expected 2 pads"),
        ("Pad", [normal(2), [1, 1], None, [1]], {}, "out of range"),
        ("Pad", [normal(2), [1, 1]], {"mode": "mirror"}, "found 'mirror'"),
        ("Range", [0, 1, 0], {}, "must not be zero"),
        ("Range", [0.0, 1.0, 0.0], {}, "must not be zero"),
        ("Range", [0.0, np.nan, 1.0], {}, "must be finite"),
        ("OneHot", [[0], -1, [0, 1]], {}, "must not be negative"),
        ("CumSum", [normal(2), 1], {}, "out of range"),
        ("TopK", [normal(2), [3]], {"outputs": 2}, "has no 3 elements"),
    ],
)
def test_bad_input_is_named(operator, inputs, attributes, message):
    for constants in ((), (0, 1, 2, 3)):
        model, feed = single(operator, inputs, constants, **attributes)
        with pytest.raises(bbrt.Error, match=f"{operator}.*{message}"):
            bbrt.compile(model).run(feed)
