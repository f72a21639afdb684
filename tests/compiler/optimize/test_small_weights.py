"""Quantised and float16 weights of real sizes stay small, whatever the model does between storing and using them."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_close, check, kernels_of, normal, parse, single, with_constants

import bbrt
from bbrt.compiler.frontend.ops.standard.gguf import FORMATS

DEPTH, COLUMNS, BLOCK = 1024, 1040, 32  # over 2**20 weights
PRODUCT = "block_quantized.product"


def levels(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape, np.int16).astype(dtype)


def quantized(dtype, shape, axis, block, scale_type=np.float32):
    """A DequantizeLinear that makes `w`, its constants, and its result."""
    counts = [-(-size // (block or 1)) if index == axis else size if block else 1 for index, size in enumerate(shape)]
    q, scale, zero = (
        levels(dtype, *shape),
        (np.abs(normal(*counts)) / 50 + 0.01).astype(scale_type),
        levels(dtype, *counts),
    )
    places = np.arange(shape[axis]) // (block or 1)
    weights = (q.astype("f") - zero.astype("f").take(places, axis)) * scale.astype("f").take(places, axis)
    constants = {"q": q, "s": scale if block else scale.ravel(), "z": zero if block else zero.ravel()}
    return f"w = DequantizeLinear<axis = {axis}, block_size = {block}>(q, s, z)", constants, weights


def bytes_held(compiled):
    return sum(array.nbytes for array in compiled.program.constants)


def assert_stays_small(model, feed, expected, weights, bits, tmp_path, tolerance=1e-5):
    """A saved file may hold the model's own bytes beside the kernel's."""
    compiled = check(model, feed, expected=expected, tolerance=tolerance)
    assert bytes_held(compiled) < weights * (bits + 2.5) / 8  # with two float32 parameters for every 32
    compiled.save(tmp_path / "model.bbrt")
    assert (tmp_path / "model.bbrt").stat().st_size < 1.05 * (bytes_held(compiled) + model.ByteSize())
    assert not any(f"{DEPTH}, {COLUMNS}]" in line.partition(" -> ")[2] for line in compiled.program.listing)
    return compiled


@pytest.mark.parametrize("floats", [np.float32, np.float16])
@pytest.mark.parametrize(("dtype", "block"), [(ml_dtypes.int4, BLOCK), (ml_dtypes.uint4, 0), (np.int8, BLOCK)])
def test_a_large_matrix(dtype, block, floats, tmp_path):
    node, constants, weights = quantized(dtype, (DEPTH, COLUMNS), 0 if block else 1, block, floats)
    name, x = "float" if floats is np.float32 else "float16", normal(2, DEPTH, dtype=floats)
    model = with_constants(parse(f"({name}[n, {DEPTH}] x) => (y) {{ {node}  y = MatMul(x, w) }}"), **constants)
    bits, tolerance = ml_dtypes.iinfo(dtype).bits, 1e-5 if floats is np.float32 else 1e-3
    compiled = assert_stays_small(
        model, {"x": x}, [(x @ weights).astype(floats)], weights.size, bits, tmp_path, tolerance
    )
    assert [name for name in kernels_of(compiled) if name != "elementwise.chain"] == [PRODUCT]


USES = {
    "transposed": ("t = Transpose(w)  y = MatMul(x, t)", lambda x, w: x @ w.T),
    "split": (
        "a, b = Split<num_outputs = 2>(w)  p = Gemm<transB = 1>(x, a)  r = Gemm<transB = 1>(x, b)  y = Mul(p, r)",
        lambda x, w: np.multiply(*np.split(x @ w.T, 2, 1)),
    ),
    "split along the depth": (
        """a, b = Split<axis = 1, num_outputs = 2>(w)  u, v = Split<axis = 1, num_outputs = 2>(x)
           p = Gemm<transB = 1>(u, a)  r = Gemm<transB = 1>(v, b)  y = Add(p, r)""",
        lambda x, w: x @ w.T,
    ),
    "joined": (
        "a, b = Split<num_outputs = 2>(w)  c = Concat<axis = 0>(b, a)  y = Gemm<transB = 1>(x, c)",
        lambda x, w: x @ np.roll(w, COLUMNS // 2, 0).T,
    ),
    "used twice": (
        "t = Transpose(w)  p = MatMul(x, t)  n = Neg(x)  r = Gemm<transB = 1>(n, w)  y = Sub(p, r)",
        lambda x, w: 2 * x @ w.T,
    ),
    "in a branch": (
        """m = ReduceMax<keepdims = 0>(x)  c = IsNaN(m)  y = If(c) <
            then_branch = t () => (a) { n = Neg(x)  a = Gemm<transB = 1>(n, w) },
            else_branch = e () => (b) { b = Gemm<transB = 1>(x, w) }>""",
        lambda x, w: x @ w.T,
    ),
    "in a loop": (
        "y = Scan(x) <num_scan_inputs = 1, body = b (row) => (r) { t = Transpose(w)  r = MatMul(row, t) }>",
        lambda x, w: x @ w.T,
    ),
}


def stored_as(form):
    """Nodes that make a [COLUMNS, DEPTH] matrix `w`, their constants, the matrix, and the bits of each weight."""
    if form == "int4":
        return *quantized(ml_dtypes.int4, (COLUMNS, DEPTH), 1, BLOCK), 4
    if form == "int4 by rows of blocks":
        node, constants, weights = quantized(ml_dtypes.int4, (COLUMNS * DEPTH // BLOCK, BLOCK), 0, 0)
        nodes = f"{node.replace('w =', 'rows =')}  w = Reshape(rows, shape)"
        return nodes, constants | {"shape": [COLUMNS, DEPTH]}, weights.reshape(COLUMNS, DEPTH), 4
    if form == "q4_0":
        q, scales = (
            levels(np.uint8, COLUMNS * DEPTH // BLOCK, 16),
            normal(COLUMNS * DEPTH // BLOCK, 1, dtype=np.float16),
        )
        weights = (np.concatenate([q & 15, q >> 4], 1).astype("f") - 8) * scales
        node = f'w = DequantizePacked<format = "gguf:q4_0", shape = [{COLUMNS}, {DEPTH}]>(q)'
        return node, {"q": np.concatenate([scales.view(np.uint8), q], 1).ravel()}, weights.reshape(COLUMNS, DEPTH), 4
    halves = normal(COLUMNS, DEPTH, dtype=np.float16)
    return "w = Cast<to = 1>(halves)", {"halves": halves}, halves.astype("f"), 16


FORMS = ["int4", "int4 by rows of blocks", "q4_0", "float16"]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_goes_through_views_and_into_bodies(form, use, tmp_path):
    (nodes, constants, weights, bits), (body, reference), x = stored_as(form), USES[use], normal(11, DEPTH)
    model = with_constants(parse(f"(float[n, {DEPTH}] x) => (y) {{ {nodes}  {body} }}", 29), **constants)
    assert_stays_small(model, {"x": x}, [reference(x, weights)], weights.size, bits, tmp_path)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("form", FORMS)
def test_a_table_widens_only_what_is_picked(form, axis, tmp_path):
    nodes, constants, weights, bits = stored_as(form)
    model = with_constants(
        parse(f"(int64[b, n] i) => (y) {{ {nodes}  y = Gather<axis = {axis}>(w, i) }}", 29), **constants
    )
    indices = np.int64([[0, 1023, -1], [33, -1000, 33]])
    bits = max(bits, 8 * axis)
    compiled = assert_stays_small(model, {"i": indices}, [weights.take(indices, axis)], weights.size, bits, tmp_path, 0)
    with pytest.raises(bbrt.RunError, match="out of range"):
        compiled(indices + 2000)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.uint4, ml_dtypes.int2])
@pytest.mark.parametrize(("axis", "block"), [(0, 0), (1, 0), (0, 16)])
def test_an_embedding_and_its_first_rows(dtype, axis, block, tmp_path):
    node, constants, weights = quantized(dtype, (4100, 257), axis, block)
    model = parse(f"(int64[n] i) => (y, z0) {{ {node}  y = Gather(w, i)  n = Shape(i)  z0 = Slice(w, first, n) }}", 25)
    indices, bits = np.int32([5, -1, 4099, 17]).astype(np.int64), ml_dtypes.iinfo(dtype).bits + 2 * bool(block)
    with_constants(model, first=[0], **constants)
    assert_stays_small(model, {"i": indices}, [weights[indices], weights[:4]], weights.size, bits, tmp_path, 0)


def test_scales_along_the_depth_scale_the_rows(tmp_path):
    q, scales, x = levels(np.int8, DEPTH, COLUMNS), normal(DEPTH), normal(2, DEPTH)
    model = parse(f"(float[n, {DEPTH}] x) => (y) {{ w = DequantizeLinear<axis = 0>(q, s)  y = MatMul(x, w) }}")
    assert_stays_small(with_constants(model, q=q, s=scales), {"x": x}, [x * scales @ q], q.size, 8, tmp_path)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.int16])
def test_weights_that_no_kernel_reads_are_widened_once(dtype):
    node, constants, weights = quantized(dtype, (DEPTH, COLUMNS), 1, 16)
    model = with_constants(parse(f"(float[n, {DEPTH}] x) => (y, w) {{ {node}  y = MatMul(x, w) }}"), **constants)
    compiled = check(model, {"x": normal(2, DEPTH)}, expected=[normal(2, DEPTH) @ weights, weights])
    assert sorted(kernels_of(compiled)) == ["dense.product", "movement.copy"]


@pytest.mark.parametrize("floats", [np.float32, np.float16])
def test_matmul_n_bits_is_saved_once(floats, tmp_path):
    fields, scales = levels(np.uint8, COLUMNS, DEPTH // BLOCK, 16), normal(COLUMNS, DEPTH // BLOCK, dtype=floats)
    attributes = {"K": DEPTH, "N": COLUMNS, "block_size": BLOCK, "domain": "com.microsoft"}
    model, feed = single("MatMulNBits", [normal(2, DEPTH, dtype=floats), fields, scales], (1, 2), **attributes)
    check(model, feed, tolerance=1e-5 if floats is np.float32 else 2e-3).save(tmp_path / "model.bbrt")
    assert (tmp_path / "model.bbrt").stat().st_size < 1.3 * model.ByteSize()


@pytest.mark.parametrize("name", FORMATS)
def test_every_gguf_format_reaches_the_kernel(name):
    elements, fields, _ = FORMATS[name]
    blocks = levels(np.uint8, 64 * 256 // elements, sum(fields))
    decoder, _ = single(
        "DequantizePacked", [blocks.ravel()], opset=29, format=f"gguf:{name}", shape=[len(blocks), elements]
    )
    with np.errstate(all="ignore"):
        (decoded,) = ReferenceEvaluator(decoder).run(None, {"x0": blocks.ravel()})
    usable = np.resize(np.flatnonzero(np.abs(decoded).max(1) < 1e9), len(blocks))
    node = f'w = DequantizePacked<format = "gguf:{name}", shape = [64, 256]>(q)'
    model = parse(f"(float[n, 256] x) => (y) {{ {node}  y = Gemm<transB = 1>(x, w) }}", 29)
    compiled, x = bbrt.compile(with_constants(model, q=blocks[usable].ravel())), normal(2, 256)
    assert_close(compiled(x), x @ decoded[usable].reshape(64, 256).T)
    assert kernels_of(compiled) == [PRODUCT]


@pytest.mark.parametrize("seed", range(40))
def test_random_views_pick_the_right_scales(seed):
    random, shapes = np.random.default_rng(seed), [(96, 80), (4, 24, 80), (48, 5, 32), (240, 32), (6, 1280)]
    shape = shapes[random.integers(len(shapes))]
    axis, block = random.integers(len(shape)), random.choice([0, 7, 16, 32])
    node, constants, weights = quantized(random.choice([np.int8, ml_dtypes.uint4]), shape, axis, block)
    shape = shapes[random.integers(len(shapes))]
    order, (start, step) = random.permutation(len(shape)), random.choice([[0, 1], [2, 1], [1, 2]])
    weights = weights.reshape(shape).transpose(order)[start::step]
    model = parse(f"""(int64[n] i) => (y) {{ {node}  r = Reshape(w, shape)  t = Transpose<perm = {order.tolist()}>(r)
        p = Slice(t, start, end, first, step)  c = Concat<axis = {seed % 2}>(p, p)  y = Gather(c, i) }}""")
    with_constants(model, shape=shape, start=[start], end=[9999], first=[0], step=[step], **constants)
    indices = np.arange(-2, len(weights))
    check(model, {"i": indices}, expected=[np.concatenate([weights] * 2, seed % 2)[indices]], tolerance=0)


def widened_bfloats(*shape):
    return normal(*shape).astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize(("rows", "transposed"), [(1, 0), (2, 1), (4, 0), (9, 1)])
def test_float32_weights_that_fit_bfloat16_are_held_and_saved_in_16_bits(rows, transposed, tmp_path, monkeypatch):
    monkeypatch.setattr("bbrt.compiler.primitives.products.MAX_NARROWED_ROWS", 9)  # to reach the kernel's chunks too
    weights, x = widened_bfloats(401, 339), normal(rows, 401)
    graph = parse(f"(float[{rows}, 401] x) => (y) {{ y = Gemm<transB = {transposed}>(x, w) }}")
    compiled = bbrt.compile(with_constants(graph, w=weights.T.copy() if transposed else weights))
    assert kernels_of(compiled) == [PRODUCT]
    compiled.save(tmp_path / "model.bbrt")
    assert (tmp_path / "model.bbrt").stat().st_size < 0.6 * weights.nbytes
    for each in (compiled, bbrt.compile(tmp_path / "model.bbrt")):
        assert_close(each.run({"x": x})["y"], x @ weights)


@pytest.mark.parametrize(("rows", "last_weight"), [(1, 1 + 2**-23), (5, 1), ("n", 1)])
def test_weights_stay_float32_if_one_does_not_fit_or_rows_may_be_many(rows, last_weight):
    weights = widened_bfloats(401, 339)
    weights[-1, -1] = last_weight
    model = with_constants(parse(f"(float[{rows}, 401] x) => (y) {{ y = MatMul(x, w) }}"), w=weights)
    assert kernels_of(bbrt.compile(model)) == ["dense.product"]
