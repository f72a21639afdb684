import numpy as np
import pytest
from support import check, kernels_of, normal, parse, single

import bbrt


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("(float[n,3,4] x) => (y) <int64[2] s = {0,-1}> { y = Reshape(x, s) }", ("n", 12)),
        ("(float[n,2] a, float[m,2] b) => (y) { y = Concat<axis=0>(a, b, a) }", ("2*n + m", 2)),
        ("(float[n,k] a, float[j,5] b) => (y) { y = MatMul(a, b) }", ("n", 5)),
        ("(float[1,1,h] x, float[4,1,3] w) => (y) { y = Conv<strides=[2], pads=[1,1]>(x, w) }", (1, 4, "(h + 1)//2")),
        ("(float[n] x) => (y) { y = NonZero(x) }", (1, "_0")),
        ("(float[n,2] x) => (float[7,7] y) { y = Relu(x) }", ("n", 2)),
    ],
)
def test_inferred_formulas(text, shape):
    assert bbrt.infer_shapes(parse(text))["y"].shape == shape


def test_unknown_is_not_invalid():
    types = bbrt.infer_shapes(parse("(float[n] x) => (y, z) { t = Mystery(x) y = Relu(t) z = Neg(x) }"))
    assert types["y"] == (None, None)
    assert types["z"] == (np.float32, ("n",))


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("MatMul(a, a)", "3 and 2"),
        ("Gemm(a, a)", "3 and 2"),
        ("Concat<axis=0>(a, b)", "3 and 2"),
        ("Concat<axis=2>(a, a)", "axis 2"),
        ("Softmax<axis=-3>(a)", "axis -3"),
        ("Transpose<perm=[0,0]>(a)", "not a permutation"),
        ("Add(a, b)", "do not broadcast"),
        ("Add(a, i)", "one element type"),
    ],
)
@pytest.mark.parametrize("function", [bbrt.infer_shapes, bbrt.compile])
def test_invalid_nodes_are_named(node, cause, function):
    with pytest.raises(bbrt.ModelError, match=f"'culprit'.*{cause}"):
        function(parse(f"(float[2,3] a, float[3,2] b, int64[1] i) => (y) {{ [culprit] y = {node} }}"))


def test_everything_unsupported_is_listed_at_once():
    with pytest.raises(bbrt.ModelError, match=r"(?s)attribute 'hue' of Relu.*operator First.*operator Second"):
        bbrt.compile(parse("(float[2] x) => (y) { a = First(x) b = Second(a) y = Relu<hue=1>(b) }"))


def test_axes_of_one_name_must_agree_where_they_meet():
    model = bbrt.compile(parse("(float[n] ids, float[n] mask) => (y) { y = Mul(ids, mask) }"))
    with pytest.raises(bbrt.InputError, match=r"3 and 4.*'ids'.*'mask'"):
        model(normal(3), normal(4))


def test_axes_of_one_name_may_differ_elsewhere():
    check(parse("(float[n,n] x, float[n] z) => (y, w) { y = Neg(x) w = Neg(z) }"), {"x": normal(2, 3), "z": normal(5)})


def test_sizes_that_depend_on_data():
    model = parse("""(float[n] x, int64[m] table) => (y) <int64 zero = {0}, int64 one = {1}, int64 last = {-1}> {
        found = NonZero(x) row = Gather(found, zero) picked = Gather(table, row) end = Gather(picked, last)
        y = Range(zero, end, one)
    }""")
    feeds = [{"x": np.float32(x), "table": np.arange(0, 5000, 1000)} for x in ([0, 1, 0], [1], [0, 1, 1, 0, 1], [1, 1])]
    assert "host" not in kernels_of(check(model, *feeds))


@pytest.mark.parametrize("stored", [(), (1, 2, 3, 4)])
@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_bounds(step, stored):
    for start, end in [(0, 9), (-2, 2**62), (3, -(2**63)), (-9, -1), (8, 1), (2, 2)]:
        model, feed = single("Slice", [normal(2, 7), [start], [end], [-1], [step]], stored, open_axes=bool(stored))
        check(model, feed)


@pytest.mark.parametrize("stored", [(), (1,)])
@pytest.mark.parametrize("target", [[0, -1], [-1, 0, 2], [4, 3, 2], [24]])
def test_reshape_targets(target, stored):
    check(*single("Reshape", [normal(2, 3, 4), target], stored, open_axes=bool(stored)))


@pytest.mark.parametrize("target", [[-1, -1], [5, -1], [-2, -12], [1, 1, 24, 0], [2**62, 2**62]])
def test_bad_reshape_targets_at_run_time(target):
    model, feed = single("Reshape", [normal(2, 3, 4), target])
    with pytest.raises(bbrt.RunError, match=r"cannot be reshaped|too large"):
        bbrt.compile(model).run(feed)
