import re

import numpy as np
import pytest
from support import check, kernels_of, normal, parse, single, with_constants

import bbrt


@pytest.mark.parametrize("dtype", [np.float16, np.bool_, np.int64, np.complex128, object])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_gather(dtype, axis, shape):
    x = np.arange(60).reshape(3, 4, 5)
    x = x.astype(str).astype(object) if dtype is object else x.astype(dtype)
    indices = np.random.default_rng(0).integers(-3, 3, shape, np.int32)
    for constants in ((), (1,), (0, 1)):
        check(*single("Gather", [x, indices], constants, open_axes=True, axis=axis), expected=[x.take(indices, axis)])


@pytest.mark.parametrize(
    ("indices", "is_view"),
    [(2, True), (-1, True), ([[0, 2], [4, 6]], True), ([-3, -2], True), ([-1, 0], False), ([2, 1], False)],
)
def test_evenly_spaced_indices_make_a_view(indices, is_view):
    model = parse("(float[n, m] x) => (y) { t = Gather<axis = 1>(x, i) y = Relu(t) }")
    compiled = check(with_constants(model, i=indices), {"x": normal(2, 7)}, {"x": normal(3, 9)})
    assert ("gather.take" not in kernels_of(compiled)) == is_view


def test_a_table_of_positions_is_sliced():
    model = parse("""(float[n, 4] x) => (y) <int64 zero = {0}, int64 one = {1}> {
        s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) p = Gather(table, r) y = Add(x, p) }""")
    compiled = check(with_constants(model, table=normal(6, 4)), *({"x": normal(n, 4)} for n in (0, 1, 6)))
    assert kernels_of(compiled) == ["elementwise.chain"]
    with pytest.raises(bbrt.Error, match="index 6 is out of range for an axis of size 6"):
        compiled(normal(7, 4))


def test_a_slice_of_stored_positions_is_a_view_too():
    model = parse("""(float[n, 4] x) => (y) <int64[1] one = {1}, int64[1] two = {2}> {
        n = Shape<end = 1>(x) end = Mul(n, two) r = Slice(positions, one, end, one, two)
        p = Gather(table, r) y = Add(x, p) }""")
    model = with_constants(model, table=normal(20, 4), positions=np.arange(2, 18)[None])
    assert kernels_of(check(model, *({"x": normal(n, 4)} for n in (1, 3, 8)))) == ["elementwise.chain"]


@pytest.mark.parametrize("index", [3, -4])
@pytest.mark.parametrize("constants", [(), (1,), (0, 1)])
def test_an_index_out_of_range_fails_the_run(index, constants):
    model, feed = single("Gather", [normal(3), index], constants)
    compiled = bbrt.compile(model)
    with pytest.raises(bbrt.RunError, match=f"Gather.*index {index} is out of range"):
        compiled.run(feed)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_elements(axis):
    x, indices = normal(3, 4, 5), np.random.default_rng(1).integers(-3, 3, (2, 4, 3))
    check(*single("GatherElements", [x, indices], open_axes=True, axis=axis))
    for reduction in ("none", "add", "mul", "max", "min"):
        check(*single("ScatterElements", [x, indices, normal(2, 4, 3)], open_axes=True, axis=axis, reduction=reduction))


@pytest.mark.parametrize(("batch", "length"), [(0, 1), (0, 3), (1, 1), (1, 2), (2, 1)])
def test_tuples_of_coordinates(batch, length):
    x, indices = normal(3, 4, 9), np.random.default_rng(2).integers(-3, 3, (3, 4, length))
    check(*single("GatherND", [x, indices], [1], open_axes=True, batch_dims=batch))
    check(*single("ScatterND", [x, indices, normal(3, 4, *x.shape[length:])], open_axes=True, reduction="add"))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64, np.float16, np.float32, np.float64])
def test_a_mean_does_not_overflow(dtype):
    limits = np.finfo(dtype) if np.dtype(dtype).kind == "f" else np.iinfo(dtype)
    x, updates = np.array([limits.max, limits.min, 3, 7], dtype), np.array([limits.max, limits.min, 4], dtype)
    expected = np.array([limits.max, limits.min, 3.5 if x.dtype.kind == "f" else 3, 7], dtype)
    model, feed = single("ScatterElements", [x, np.arange(3), updates], opset=29, reduction="mean")
    check(model, feed, expected=[expected], tolerance=0)


@pytest.mark.parametrize("updates", ["x", "a"])
def test_scatter_overwrites_a_table_that_nothing_else_reads(updates):
    model = parse(f"""(float[1000] x, int64[1000] i) => (y) {{
        a = Neg(x) b = ScatterElements(a, i, {updates}) y = Gather(b, i) }}""")
    feed = {"x": normal(1000), "i": np.random.default_rng(4).permutation(1000)}
    compiled = check(model, feed)
    compiled.run(feed)
    arena = int(re.search(r"arena: ([\d,]+)", compiled.explain())[1].replace(",", ""))
    assert round(arena / 4000) == (1 if updates == "x" else 2)


@pytest.mark.parametrize(("reduction", "result"), [("add", 3 + 2j), ("mul", -2 + 2j)])
def test_scatter_reduces_complex_numbers(reduction, result):
    inputs = [np.array([1j, 2]), [[1], [-1]], np.array([1j, 1 + 1j])]
    check(*single("ScatterND", inputs, reduction=reduction), expected=[np.array([1j, result])])


def test_scatter_leaves_its_input_for_others():
    model = parse(
        "(float[n] x, int64[m] i, float[m] u) => (y) { a = Neg(x) b = ScatterElements(a, i, u) y = Add(a, b) }"
    )
    check(model, {"x": normal(5), "i": np.array([4, 0]), "u": normal(2)})


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("Gather", [normal(3), normal(2)], {}, "must be integers"),
        ("GatherElements", [normal(3, 2), np.zeros((1, 3), int)], {}, "have size 3, over 2"),
        ("GatherND", [normal(3), np.zeros((1, 2), int)], {}, "do not suit"),
        ("ScatterND", [normal(3, 2), np.zeros((1, 1), int), normal(1, 3)], {}, "must be equal"),
        ("ScatterND", [normal(3), np.zeros((1, 1), int), normal(1)], {"reduction": "xor"}, "found 'xor'"),
        ("TensorScatter", [normal(1, 3, 2), normal(1, 2, 2), np.array([2])], {}, "index 3 is out of range"),
        ("ReverseSequence", [normal(3, 2), np.array([1, 4])], {}, "out of range"),
        ("ReverseSequence", [normal(3, 2), np.array([1, -1])], {}, "out of range"),
        ("Compress", [normal(2), np.ones(3, bool)], {}, "index 2 is out of range"),
    ],
)
def test_bad_input_is_named(operator, inputs, attributes, message):
    model, feed = single(operator, inputs, opset=24, **attributes)
    with pytest.raises(bbrt.Error, match=f"{operator}.*{message}"):
        bbrt.compile(model).run(feed)


def test_sizes_that_depend_on_data_need_no_host():
    model = parse("""(float[n] x) => (y, z) <int64 zero = {0}, int64 one = {1}, int64 last = {-1}> {
        p = NonZero(x) q = Gather(p, zero) k = Gather(q, last) y = Range(zero, k, one)
        c = Cast<to = 9>(x) z = Compress(x, c) }""")
    feeds = [{"x": np.float32(x)} for x in ([1], [0, 2, 0, np.nan, -0.0], [3] * 300, [0, 1])]
    assert "host" not in kernels_of(check(model, *feeds))


@pytest.mark.parametrize(
    "x", [np.float32(2), np.int8(0), np.zeros((2, 0)), np.array([[0, 1j]]), np.array(["", "a"], object)]
)
def test_nonzero(x):
    check(*single("NonZero", [x]), expected=[np.argwhere(x).T])


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("ascending", [0, 1])
@pytest.mark.parametrize("text", [False, True])
def test_unique(axis, ascending, text):
    x = np.random.default_rng(3).integers(0, 2, (9, 3)) * 7 - 2
    x = x.astype(str).astype(object) if text else x
    check(*single("Unique", [x], outputs=4, open_axes=True, axis=axis, sorted=ascending))


@pytest.mark.parametrize("shape", [(0, 2), (2, 0)])
def test_unique_of_nothing(shape):
    x = np.zeros(shape, np.float32)
    check(*single("Unique", [x], outputs=4, axis=0), expected=np.unique(x, True, True, True, axis=0))
