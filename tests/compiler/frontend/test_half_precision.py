"""float16 and bfloat16 round at casts and outputs, and not between operators."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import assert_close, check, kernels_of, normal, parse, peer, single, with_constants

import bbrt

X = np.float16([300, 1.001])  # the square of the first is beyond float16
PORTS = "(float16[n] x) => (float16[n] y)"
SMALL = {"zero": np.int64(0), "first": np.int64([0]), "flat": np.int64([-1]), "yes": True, "once": np.int64(1)}


def model_of(body, ports=PORTS, opset=21, **constants):
    used = {name: array for name, array in SMALL.items() if name in body}
    return with_constants(parse(f"{ports} {{ {body} }}", opset), **used, **constants)


@pytest.mark.parametrize(
    "between",
    [
        "b = Identity(a)",
        "b = Reshape(a, flat)",
        "b = Concat<axis = 0>(a)",
        "b = Where(yes, a, x)",
        "b = Cast<to = 10>(a)",
        "w = Cast<to = 1>(a)  b = Cast<to = 10>(w)",
        "w = Cast<to = 1>(x)  s = Mul(w, w)  b = CastLike(s, x)",
    ],
)
def test_a_square_that_is_out_of_range_comes_back_as_in_onnx_runtime(between):
    model = model_of(f"a = Mul(x, x)  {between}  y = Sqrt(b)")
    np.testing.assert_array_equal(check(model, {"x": X}, tolerance=0)(X), X)


@pytest.mark.parametrize(
    "body",
    [
        "u = Unsqueeze(a, first)  t = Transpose(u)  b = Reshape(t, flat)  y = Sqrt(b)",
        "c = Concat<axis = 0>(x, a)  l, b = Split<num_outputs = 2>(c)  y = Sqrt(b)",
        "s = SequenceConstruct(x, a)  b = SequenceAt(s, once)  y = Sqrt(b)",
        "s = SplitToSequence(a)  b = ConcatFromSequence<axis = 0>(s)  y = Sqrt(b)",
        "b = ScatterElements(x, places, a)  y = Sqrt(b)",
        "b = Swish(a)  c = Max(a, b)  y = Sqrt(c)",
        """c = Greater(x, x)  f = Gather(c, zero)  y = If(f) <
            then_branch = t () => (float16[2] r) { r = Neg(x) },
            else_branch = e () => (float16[2] q) { q = Sqrt(a) }>""",
        """y = Loop(once, yes, x) <body = b (int64 i, bool g, float16[2] s) => (bool k, float16[2] r) {
            k = Identity(g)  p = Mul(s, s)  r = Sqrt(p) }>""",
        """y = Scan(x) <num_scan_inputs = 1, body = b (float16 s) => (float16 r) { p = Mul(s, s)  r = Sqrt(p) }>""",
    ],
)
def test_nothing_rounds_in_moves_sequences_and_bodies(body):
    model = model_of(f"a = Mul(x, x)  {body}", "(float16[2] x) => (y)", 24, places=np.int64([0, 1]))
    check(model, {"x": X}, expected=[X], tolerance=0)


def test_nothing_rounds_in_a_models_function():
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "own": 1]>
        test {PORTS} {{ a = own.Square(x)  y = Sqrt(a) }}
        <domain: "own", opset_import: ["": 21]> Square (v) => (w) {{ w = Mul(v, v) }}""")
    check(model, {"x": X}, tolerance=0)


def test_folded_constants_do_not_round_or_lend_their_precision():
    body = "a = Mul(c, c)  r = Sqrt(a)  s = Sqrt(endless)  y = Add(r, x)  z = Add(s, x)"
    model = model_of(body, "(float16[n] x) => (y, z)", c=np.float16(300), endless=np.float16(np.inf))
    check(model, {"x": X}, tolerance=0)


@pytest.mark.parametrize(
    ("ports", "body"),
    [
        ("(float16[n] x) => (a, y)", "a = Mul(x, x)  y = Sqrt(a)"),
        ("(float16[n] x) => (y)", "a = Mul(x, x)  y = Cast<to = 1>(a)"),
        ("(float16[n] x) => (y)", "a = Mul(x, x)  y = Cast<to = 6>(a)"),
        ("(float16[n] x) => (y)", "a = Mul(x, x)  y = IsInf(a)"),
        ("(float16[n] x) => (y)", "w = Cast<to = 1>(x)  a = Mul(w, w)  b = Cast<to = 10>(a)  y = Cast<to = 1>(b)"),
        (
            "(float16[2] x) => (y)",
            """y = Loop(many, yes, x) <body = b (int64 i, bool g, float16[2] s) => (bool k, float16[2] r) {
                k = Identity(g)  r = Add(s, one) }>""",
        ),
    ],
)
def test_outputs_and_pairs_of_casts_round_as_in_onnx_runtime(ports, body):
    check(model_of(body, ports, many=np.int64(3000), one=np.float16(1)), {"x": X}, tolerance=0)


@pytest.mark.parametrize(("element", "dtype"), [(10, np.float16), (16, ml_dtypes.bfloat16)])
def test_a_cast_rounds_what_arithmetic_then_reads(element, dtype):
    body = f"h = Cast<to = {element}>(x)  a = Mul(h, h)  b = Mul(a, h)  y = Cast<to = 1>(b)"
    x = normal(50) * 100
    rounded = x.astype(dtype).astype(np.float32)
    check(model_of(body, "(float[n] x) => (y)"), {"x": x}, expected=[rounded * rounded * rounded], tolerance=0)


def test_a_cast_of_bits_reads_the_declared_type():
    model = model_of("a = Mul(x, x)  y = BitCast<to = 4>(a)", "(float16[n] x) => (y)", 26)
    check(model, {"x": X}, expected=[np.float16([np.inf, X[1] * X[1]]).view(np.uint16)])


def test_a_sequence_of_open_length_holds_the_declared_type():
    model = model_of("a = Add(x, x)  y = SplitToSequence(a)", "(float16[n] x) => (y)")
    assert [(item.dtype, item.item()) for item in bbrt.compile(model)(X)] == [(np.float16, 2 * each) for each in X]


def test_every_value_has_its_declared_type():
    model = parse("""(float16[2, 4] x, float[4] wide, int8[2, 4] q) => (sum) {
        a = Mul(x, x)  eye = EyeLike(a)  noise = RandomNormalLike(a)  coins = Bernoulli(a)  power = Pow(wide, a)
        size = Shape(a)  ones = ConstantOfShape<value = float16[1] {15360}>(size)  like = CastLike(wide, a)
        normal, mean, inverse = LayerNormalization(a, gain)  scaled = RMSNormalization(a, wide)
        kept, mask = Dropout(a)  top, places = TopK(a, two)  real = DequantizeLinear(q, scale)
        named = DequantizeLinear<output_dtype = 1>(q, scale)  integers = QuantizeLinear(a, scale)
        batch, first, second = BatchNormalization<training_mode = 1>(a, gain, gain, wide, wide)
        sum = Sum(eye, noise, coins, ones, like, normal, real, batch) }""", 23)  # fmt: skip
    with_constants(model, gain=np.ones(4, np.float16), two=np.int64([2]), scale=np.float16(0.5))
    found = bbrt.infer_shapes(model)
    declared = onnx.shape_inference.infer_shapes(model).graph.value_info
    assert len(declared) > 20
    for value in declared:
        assert found[value.name].dtype == onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type), value


@pytest.mark.parametrize("dtype", [None, np.float16, np.float32])
def test_a_state_keeps_its_own_type(dtype):
    x, state = normal(1, 3, 4, dtype=np.float16), dtype and normal(1, 1, 4, 4, dtype=dtype)
    attributes = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"}
    model, feed = single("LinearAttention", [x, x, x, state], outputs=2, opset=29, **attributes)
    assert [each.dtype for each in bbrt.compile(model)(**feed)] == [np.float16, dtype or np.float16]


def test_contrib_operators_keep_their_sums_in_range():
    x, gain = normal(1, 3, 8, dtype=np.float16) * 8000 + 40000, normal(8, dtype=np.float16)
    x = np.minimum(x, 60000)
    model, feed = single("SkipLayerNormalization", [x, x, gain], (2,), domain="com.microsoft")
    wide, _ = single(
        "SkipLayerNormalization", [each.astype("f") for each in (x, x, gain)], (0, 1, 2), domain="com.microsoft"
    )
    check(model, feed, expected=[peer(wide, {})[0].astype(np.float16)], tolerance=1e-3)


LAYER = """(T[b, n, 128] x) => (y) {
    u = Cast<to = 1>(x)  p = Pow(u, two)  m = ReduceMean(p, last)  e = Add(m, small)  r = Sqrt(e)  d = Div(u, r)
    l = CastLike(d, x)  h = Mul(gain, l)
    q = MatMul(h, wq)  k = MatMul(h, wk)  v = MatMul(h, wv)
    qh = Reshape(q, heads)  kh = Reshape(k, heads)  vh = Reshape(v, heads)
    qt = Transpose<perm = [0, 2, 1, 3]>(qh)  kt = Transpose<perm = [0, 2, 3, 1]>(kh)
    vt = Transpose<perm = [0, 2, 1, 3]>(vh)
    s = MatMul(qt, kt)  su = Cast<to = 1>(s)  pu = Softmax(su)  pl = CastLike(pu, x)  o = MatMul(pl, vt)
    ot = Transpose<perm = [0, 2, 1, 3]>(o)  oh = Reshape(ot, whole)  f = MatMul(oh, wq)
    g = Add(f, gain)  y = Relu(g) }"""
NETWORK = """(T[b, 16, h, w] x) => (y) {
    p = Pad(x, pads)  c = Conv(p, filters)  n = BatchNormalization(c, gain, gain, gain, variance)  r = Relu(n)
    d = Conv<pads = [1, 1, 1, 1]>(r, filters)  s = Add(d, r)  a = HardSwish(s)
    y = MaxPool<kernel_shape = [2, 2]>(a) }"""


@pytest.mark.parametrize(("text", "shape"), [(LAYER, (2, 5, 128)), (NETWORK, (1, 16, 9, 9))], ids=["layer", "network"])
def test_a_float16_model_gets_the_fusions_of_its_float32_form(text, shape):
    weights = {name: normal(128, 128, seed=seed) / 20 for seed, name in enumerate(["wq", "wk", "wv"])}
    weights |= {"gain": normal(shape[-1 if text is LAYER else 1]), "filters": normal(16, 16, 3, 3) / 9}
    weights |= {"variance": np.ones(16)}
    others = {
        "two": np.float32(2),
        "small": np.float32(1e-6),
        "last": [-1],
        "heads": [0, 0, 4, 32],
        "whole": [0, 0, -1],
    }
    others |= {"pads": [0, 0, 1, 1] * 2}
    x, listings, results = normal(*shape, dtype=np.float16), [], []
    for dtype, name in ((np.float32, "float"), (np.float16, "float16")):
        rounded = {key: array.astype(np.float16).astype(dtype) for key, array in weights.items()}
        compiled = bbrt.compile(with_constants(parse(text.replace("T[", f"{name}[")), **rounded, **others))
        listings.append([each.replace("block_quantized", "dense") for each in kernels_of(compiled)])
        results.append(compiled(x.astype(dtype)))
    assert_close(results[1], results[0].astype(np.float16), 1e-3)
    assert [each for each in listings[1] if each not in ("elementwise.chain", "movement.copy")] == [
        each for each in listings[0] if each not in ("elementwise.chain", "movement.copy")
    ]
    assert len(listings[1]) <= len(listings[0]) + 2  # the casts of the input and the output


def test_a_pointwise_convolution_takes_its_scales_into_its_weights():
    model = parse("(float16[b, 128, h, w] x) => (y) { c = Conv(x, filters)  s = Mul(c, gain)  y = HardSwish(s) }")
    with_constants(model, filters=normal(128, 128, 1, 1, dtype=np.float16), gain=normal(128, 1, 1, dtype=np.float16))
    compiled = check(model, {"x": normal(1, 128, 3, 3, dtype=np.float16)}, tolerance=1e-3)
    assert any(line.startswith("dense.product") and "(hard_swish" in line for line in compiled.program.listing)


def test_group_query_attention_updates_its_cache_in_float16():
    x, past = normal(1, 1, 32, dtype=np.float16), normal(1, 2, 9, 16, dtype=np.float16)
    inputs = [x, x * 2, -x, past, -past, np.int32([8]), np.int32(9)]
    heads = {"num_heads": 2, "kv_num_heads": 2, "domain": "com.microsoft"}
    compiled = check(*single("GroupQueryAttention", inputs, outputs=3, **heads), tolerance=2e-3)
    updates = [line for line in compiled.program.listing if line.startswith("scatter.in_place")]
    assert len(updates) == 2 and not any("float32" in line for line in updates)


def test_data_that_is_only_moved_is_never_cast():
    model = parse("""(int64[n] i, float16[m, 64] past) => (y) {
        rows = Gather(table, i)  both = Concat<axis = 0>(past, rows)  y = Transpose(both) }""")
    table = normal(100, 64, dtype=np.float16)
    compiled = check(with_constants(model, table=table), {"i": np.int64([3, -1]), "past": table[:5]}, tolerance=0)
    assert "float32" not in "".join(compiled.program.listing)


@pytest.mark.parametrize(
    "body",
    [
        """k = Mul(x, x)  present = Concat<axis = 2>(past, k)
           t = Transpose<perm = [0, 1, 3, 2]>(present)  y = MatMul(x, t)""",
        'y, present, values = Attention(x, x, x, "", past, past)',
    ],
)
def test_a_float16_cache_grows_in_place(body):
    model = parse(f"(float16[1, 2, 1, 8] x, float16[1, 2, n, 8] past) => (y, present) {{ {body} }}", 23)
    x, past = normal(1, 2, 1, 8, dtype=np.float16), normal(1, 2, 6, 8, dtype=np.float16)
    compiled = check(model, {"x": x, "past": past}, tolerance=2e-3)
    stream = compiled.stream({"present": "past"}, {"past": past})
    y, present = compiled(x, past)
    assert stream.in_place == ["past"]
    assert_close(stream.run({"x": x})["y"], y, 0)
    assert_close(stream.state["past"], present, 0)
