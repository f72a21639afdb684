import ml_dtypes
import numpy as np
import pytest
from support import assert_close, check, kernels_of, normal, parse, peer, single, with_constants

import bbrt

MICROSOFT = {"domain": "com.microsoft"}


def integers(dtype, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


def seven_bits(*shape, seed=0):
    """Weights on which ONNX Runtime's sums do not saturate, whatever the CPU."""
    return integers(np.int8, *shape, seed=seed) // 2


def scales(*shape, size=0.01):
    return np.asarray((1 + np.abs(normal(*shape))) * size, np.float32)


@pytest.mark.parametrize("a_type", [np.uint8, np.int8])
@pytest.mark.parametrize("b_type", [np.uint8, np.int8])
@pytest.mark.parametrize("constants", [(), (1, 3)])
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "a_zeros", "b_zeros"),
    [
        ((2, 5, 33), (33, 19), (), (19,)),
        ((3, 301), (1, 301, 4), (1,), ()),
        ((9,), (9, 2), None, None),
        ((4, 9), (9,), (), None),
        ((4, 6), (6, 4), (4,), (4,)),
        ((2, 3, 6), (2, 6, 5), (2, 3, 1), (2, 1, 5)),
        ((3, 0), (0, 5), (), ()),
        ((0, 3), (3, 5), (), ()),
    ],
)
def test_integer_products_are_exact(a_type, b_type, constants, a_shape, b_shape, a_zeros, b_zeros):
    a, b = integers(a_type, *a_shape), integers(b_type, *b_shape)
    a_zero = None if a_zeros is None else integers(a_type, *a_zeros, seed=1)
    b_zero = None if b_zeros is None else integers(b_type, *b_zeros, seed=2)
    left = a.astype(np.int32) - (0 if a_zero is None else a_zero.reshape(-1, 1) if a_zero.ndim == 1 else a_zero)
    expected = left @ (b.astype(np.int32) - (0 if b_zero is None else b_zero))
    check(*single("MatMulInteger", [a, b, a_zero, b_zero], constants), expected=[expected])


@pytest.mark.parametrize("constants", [(), (1,)])
def test_the_largest_products_do_not_saturate(constants):
    inputs = [np.full((7, 4099), 255, np.uint8), np.tile(np.int8([127, -128]), (4099, 1))]
    check(*single("MatMulInteger", inputs, constants), expected=[np.tile(np.int32([127, -128]) * 255 * 4099, (7, 1))])


@pytest.mark.parametrize("constants", [(), range(1, 9)])
@pytest.mark.parametrize("per_column", [(), (21,)])
def test_rescaled_products(constants, per_column):
    a, b, zeros = integers(np.uint8, 6, 40), seven_bits(40, 21), np.zeros(per_column, np.int8)
    operands = [a, scales(), np.uint8(120), b, scales(*per_column), zeros]
    result, bias = [scales(size=0.1), np.uint8(101)], integers(np.int32, 21) * 9
    check(*single("QLinearMatMul", operands + result, constants))
    check(*single("QGemm", [*operands, bias, *result], constants, alpha=0.5, **MICROSOFT))
    operands[0], operands[3] = a.T, b.T
    check(*single("QGemm", [*operands, bias], constants, transA=1, transB=1, **MICROSOFT))
    inputs = [a, b, scales(1), scales(*per_column), np.uint8(3), zeros + 5, normal(21)]
    check(*single("MatMulIntegerToFloat", inputs, constants, **MICROSOFT))
    inputs = [normal(2, 3, 40), b, scales(*per_column), zeros, normal(21)]
    check(*single("DynamicQuantizeMatMul", inputs, constants, **MICROSOFT))


def test_siblings_share_one_quantization_and_one_product():
    layers = [
        f"""{n}_sums = MatMulInteger(integers, {n}_w, zero)  {n}_floats = Cast<to = 1>({n}_sums)
        {n}_scale = Mul(scale, {n}_s)  {n}_real = Mul({n}_floats, {n}_scale)  {n}_y = Add({n}_b, {n}_real)
        {n} = Transpose({n}_y)"""
        for n in "qkv"
    ]
    model = parse(
        f"(float[2, n, 24] x) => (q, k, v) {{ integers, scale, zero = DynamicQuantizeLinear(x) {' '.join(layers)} }}"
    )
    for seed, n in enumerate("qkv"):
        arrays = {"w": seven_bits(24, 20, seed=seed), "s": scales(*[20][:seed]), "b": normal(20, seed=seed)}
        with_constants(model, **{f"{n}_{name}": array for name, array in arrays.items()})
    kernels = kernels_of(check(model, {"x": normal(2, 5, 24)}, {"x": normal(2, 1, 24)}))
    assert [name for name in kernels if name.startswith("low_precision")] == [
        "low_precision_rows.range", "low_precision_rows.quantize", "low_precision.dense_bytes",
    ]  # fmt: skip


@pytest.mark.parametrize(
    "tail",
    [
        "a = Mul(f, column)  b = Add(a, column)  y = Mul(b, column)",
        "a = Add(f, column)  y = Mul(a, column)",
        "y = Mul(f, row)",
        "a = Mul(row, one)  y = Mul(f, a)",
        "a = Mul(f, column)  y = Add(a, f)",
        "a = Mul(f, one)  b = Add(a, row)  c = Add(b, square)  y = Relu(c)",
        "y = Mul(f, f)",
    ],
)
def test_only_scales_per_column_are_folded(tail):
    model = parse(f"""(uint8[4, 8] x, float one, float[4, 4] square) => (y) {{
        sums = MatMulInteger(x, w)  f = Cast<to = 1>(sums)  {tail} }}""")
    with_constants(model, w=seven_bits(8, 4), column=normal(4), row=normal(4, 1))
    check(model, {"x": integers(np.uint8, 4, 8), "one": np.array(0.3, np.float32), "square": normal(4, 4) * 1000})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("axis", "is_integer"), [(0, True), (1, False)])
def test_dequantized_operands_meet_as_integers(dtype, axis, is_integer):
    model = parse(f"""(float[n, 30] x) => (y) {{
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  b = DequantizeLinear<axis = {axis}>(w, ws, wz)
        y = Gemm<transB = 1>(a, b, c) }}""")
    weights = {"w": integers(dtype, 30, 30), "ws": scales(30), "wz": integers(dtype, 30), "c": normal(30)}
    compiled = check(with_constants(model, s=scales(), z=dtype(9), **weights), {"x": normal(5, 30)})
    assert ("low_precision.dense_bytes" in kernels_of(compiled)) == is_integer


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, np.int8, np.uint8])
@pytest.mark.parametrize(("attributes", "shape"), [("", ()), ("", (130,)), ("<axis = 0, block_size = 32>", (5, 130))])
def test_dequantized_weights_stay_small(dtype, attributes, shape):
    weights, scale, zero, x = integers(dtype, 133, 130), scales(*shape), integers(dtype, *shape), normal(3, 133)
    model = parse(f"(float[n, 133] x) => (y) {{ b = DequantizeLinear{attributes}(w, s, z)  y = MatMul(x, b) }}", 25)
    scale_of, zero_of = (each.repeat(32, 0)[:133] if attributes else each for each in (scale, zero.astype(float)))
    expected = (x @ ((weights.astype(float) - zero_of) * scale_of)).astype(np.float32)
    compiled = check(with_constants(model, w=weights, s=scale, z=zero), {"x": x}, expected=[expected])
    assert kernels_of(compiled) == ["block_quantized.product"]


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["none", "packed", "floats"])
@pytest.mark.parametrize(("rows", "depth", "block"), [(1, 64, 32), (3, 75, 16), (20, 300, 128)])
@pytest.mark.parametrize("constants", [(), range(1, 6)])
def test_matmul_n_bits(bits, zeros, rows, depth, block, constants):
    columns, blocks = 261, -(-depth // block)
    x, b, scale = (
        normal(1, rows, depth),
        integers(np.uint8, columns, blocks, block * bits // 8),
        normal(columns, blocks),
    )

    def unpacked(array):
        return ((array[..., None] >> np.arange(0, 8, bits)) % 2**bits).reshape(columns, -1)

    given = {"none": None, "packed": integers(np.uint8, columns, -(-blocks * bits // 8)), "floats": scale + 1}[zeros]
    zero = unpacked(given) if zeros == "packed" else np.full(scale.shape, 2 ** (bits - 1)) if given is None else given
    block_of = np.arange(depth) // block
    expected = x @ ((unpacked(b)[:, :depth] - zero[:, block_of]) * scale[:, block_of]).T + normal(columns)
    inputs, attributes = [x, b, scale, given, None, normal(columns)], {"K": depth, "N": columns, "block_size": block}
    model, feed = single("MatMulNBits", inputs, constants, bits=bits, **attributes, **MICROSOFT)
    compiled = check(model, feed, expected=[expected.astype(np.float32)])
    if bits == 4:
        assert_close(compiled(**feed), peer(model, feed)[0])
    if constants:
        assert kernels_of(compiled) == ["block_quantized.product"]


def test_matmul_n_bits_in_float16():
    inputs = [normal(2, 64, dtype=np.float16), integers(np.uint8, 5, 2, 16), normal(5, 2, dtype=np.float16)]
    check(*single("MatMulNBits", inputs, (1, 2), K=64, N=5, block_size=32, **MICROSOFT), tolerance=2e-3)


def test_matmul_n_bits_with_reordered_groups():
    groups = np.random.default_rng(0).permutation(np.arange(64, dtype=np.int32) // 16)
    x, b, scale = normal(3, 64), integers(np.uint8, 5, 4, 16), normal(5, 4)
    expected = x @ ((b.reshape(5, 64) - np.float32(128)) * scale[:, groups]).T
    attributes = {"K": 64, "N": 5, "block_size": 16, "bits": 8}
    check(
        *single("MatMulNBits", [x, b, scale, None, groups], range(1, 5), **attributes, **MICROSOFT), expected=[expected]
    )


def test_matmul_n_bits_names_what_is_the_wrong_size():
    inputs = [normal(3, 64), integers(np.uint8, 5, 4, 8), normal(5, 3)]
    with pytest.raises(bbrt.ModelError, match=r"scales found and needed.*15 and 20"):
        bbrt.compile(single("MatMulNBits", inputs, (1, 2), K=64, N=5, block_size=16, **MICROSOFT)[0])


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "gather_axis", "quantize_axis"),
    [
        (np.uint8, 4, 0, 1),
        (np.uint8, 8, 0, 1),
        (np.uint8, 2, 0, 1),
        (ml_dtypes.int4, 4, 0, 1),
        (ml_dtypes.uint4, 4, 1, 0),
        (ml_dtypes.int4, 4, 0, 0),
    ],
)
def test_gather_block_quantized(dtype, bits, gather_axis, quantize_axis, has_zeros):
    per_byte = 8 // bits if dtype == np.uint8 else 1
    rows, columns = (48, 3) if quantize_axis else (3, 48)
    zero = integers(dtype, rows, -(-columns // per_byte)) if has_zeros else None
    inputs = [integers(dtype, 48, 48 // per_byte), np.array([[0, 47, -1], [17, -30, 5]]), normal(rows, columns), zero]
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    check(*single("GatherBlockQuantized", inputs, (0, 2, 3), bits=bits, block_size=16, **axes, **MICROSOFT))


def test_gathering_blocks_out_of_range_gives_zeros():
    inputs = [np.full((2, 8), 0x99, np.uint8), np.array([1, 2, -3]), np.float32([[2], [3]])]
    model, feed = single("GatherBlockQuantized", inputs, (0, 2), block_size=16, **MICROSOFT)
    check(model, feed, expected=[np.float32([[3], [0], [0]]).repeat(16, 1)])


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_float16_weights_stay_float16(rows):
    x, weights = normal(rows, 200, dtype=np.float16), normal(100, 200, dtype=np.float16)
    model, feed = single("Gemm", [x, weights], (1,), transB=1)
    compiled = check(model, feed, expected=[(x.astype(float) @ weights.T).astype(np.float16)], tolerance=1e-3)
    assert sum(array.nbytes for array in compiled.program.constants) < 1.2 * weights.nbytes


def test_float16_weights_that_are_cast_stay_float16():
    model = parse("(float[n, 200] x) => (y) { w = Cast<to = 1>(halves)  t = Transpose(w)  y = MatMul(x, t) }")
    compiled = check(with_constants(model, halves=normal(100, 200, dtype=np.float16)), {"x": normal(2, 200)})
    assert kernels_of(compiled) == ["block_quantized.product"]


def test_a_quantized_table_stays_small():
    model = parse("(int64[n] i) => (y) { table = DequantizeLinear(w, s, z)  y = Gather(table, i) }")
    with_constants(model, w=integers(np.uint8, 300, 20), s=scales(), z=np.uint8(77))
    compiled = check(model, {"i": np.array([299, 0, -4])}, tolerance=0)
    assert sum(array.nbytes for array in compiled.program.constants) < 7000


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def test_bf16_rounds_only_the_operands_of_products():
    model = parse("(float[n, 65] x, float[n, 40] r) => (y) { a = MatMul(x, w)  b = Add(a, c)  y = Add(b, r) }")
    x, weights, bias, residual = normal(9, 65), normal(65, 40), normal(40), normal(9, 40)
    compiled = bbrt.compile(with_constants(model, w=weights, c=bias), precision="bf16")
    assert_close(compiled(x, residual), rounded(x) @ rounded(weights) + bias + residual)
    assert kernels_of(compiled) == ["low_precision_rows.bfloats", "low_precision.dense_bfloats"]
