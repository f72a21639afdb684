import numpy as np
import pytest
from support import check, kernels_of, normal, parse, with_constants

PORTS = "float[b,4,l,8] q, float[b,4,s,8] k, float[b,4,s,6] v, float[b,1,l,s] bias, bool[b,1,l,s] keep"
SCORES = "kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, kt)"
END = "p = Softmax(m) y = MatMul(p, v)"
GUARDED_END = "p = Softmax(m) nan = IsNaN(p) w = Where(nan, zero, p) y = MatMul(w, v)"
NUMBERS = {"zero": 0, "half": 0.5, "three": 3, "low": -1e4, "never": -np.inf}


def shape_of(name, *sizes):
    """Nodes that build a shape. "b" is the batch, "l" the queries and "s" the keys."""
    places = {"b": ("q", 0), "l": ("q", 2), "s": ("k", 2)}
    nodes = [
        f"{name}{index} = Shape<start={places[size][1]}, end={places[size][1] + 1}>({places[size][0]})"
        if size in places
        else f"{name}{index} = Constant<value_ints=[{size}]>()"
        for index, size in enumerate(sizes)
    ]
    return f"{' '.join(nodes)} {name} = Concat<axis=0>({', '.join(f'{name}{index}' for index in range(len(sizes)))})"


def feed(batch, queries, keys):
    keep = normal(batch, 1, queries, keys, seed=5) > 0
    keep[:, :, 0] = False
    tensors = {"q": (4, queries, 8), "k": (4, keys, 8), "v": (4, keys, 6), "bias": (1, queries, keys)}
    return {name: normal(batch, *shape, seed=ord(name[0])) for name, shape in tensors.items()} | {"keep": keep}


def compiled(body, outputs="y"):
    alike = "kv = Concat<axis=3>(k, v) qk = Concat<axis=2>(q, k)"  # shows sizes equal, as projections of one input are
    model = parse(f"({PORTS}) => ({outputs}) {{ {alike} {body} }}")
    with_constants(model, **{name: np.float32(number) for name, number in NUMBERS.items()})
    return kernels_of(check(model, feed(2, 7, 19), feed(1, 1, 3)))


TILED = {
    "plain": f"{SCORES} m = Identity(s) {END}",
    "divided scores and a bias": f"{SCORES} t = Div(s, three) m = Add(bias, t) {END}",
    "scaled queries and keys": f"""a = Mul(q, half) kt = Transpose<perm=[0,1,3,2]>(k) c = Mul(kt, three)
        m = MatMul(a, c) {END}""",
    "keys scaled first": f"c = Mul(half, k) kt = Transpose<perm=[0,1,3,2]>(c) m = MatMul(q, kt) {END}",
    "selected": f"{SCORES} m = Where(keep, s, low) {END}",
    "filled": f"{SCORES} m = Where(keep, low, s) {END}",
    "selected and then biased": f"{SCORES} t = Where(keep, s, three) m = Add(t, bias) {END}",
    "biased and then selected": f"{SCORES} t = Add(s, bias) m = Where(keep, t, three) {END}",
    "capped": f"{SCORES} t = Div(s, three) u = Tanh(t) c = Mul(u, three) m = Add(c, bias) {END}",
    "masked rows give NaN": f"{SCORES} m = Where(keep, s, never) {END}",
    "masked rows are guarded": f"{SCORES} mask = Where(keep, zero, never) m = Add(s, mask) {GUARDED_END}",
    "keys transposed in three axes": f"""{shape_of("flat", -1, "s", 8)} {shape_of("back", "b", 4, 8, "s")}
        a = Reshape(k, flat) t = Transpose<perm=[0,2,1]>(a) kt = Reshape(t, back) m = MatMul(q, kt) {END}""",
    "batched products": f"""{shape_of("qs", -1, "l", 8)} {shape_of("ks", -1, "s", 8)} {shape_of("vs", -1, "s", 6)}
        {shape_of("four", "b", 4, "l", "s")} {shape_of("flat", -1, "l", "s")}
        a = Reshape(q, qs) c = Reshape(k, ks) d = Reshape(v, vs) kt = Transpose<perm=[0,2,1]>(c) s = MatMul(a, kt)
        t = Reshape(s, four) u = Add(t, bias) m = Reshape(u, flat) p = Softmax(m) y = MatMul(p, d)""",
    "five axes": f"""{shape_of("qs", "b", 2, 2, "l", 8)} {shape_of("ks", "b", 2, 2, "s", 8)}
        {shape_of("vs", "b", 2, 2, "s", 6)} {shape_of("bs", "b", 1, 1, "l", "s")}
        a = Reshape(q, qs) c = Reshape(k, ks) d = Reshape(v, vs) e = Reshape(bias, bs)
        kt = Transpose<perm=[0,1,2,4,3]>(c) s = MatMul(a, kt) m = Add(s, e) p = Softmax(m) y = MatMul(p, d)""",
    "einsum": """s = Einsum<equation="bhld,bhsd->bhls">(q, k) p = Softmax(s)
        y = Einsum<equation="bhls,bhsd->bhld">(p, v)""",
}
LEFT_ALONE = {
    "softmax over queries": (f"{SCORES} p = Softmax<axis=2>(s) y = MatMul(p, v)", "y"),
    "weights are an output": (f"{SCORES} m = Identity(s) {END}", "y, p"),
    "scores are an output": (f"{SCORES} m = Add(s, bias) {END}", "y, s"),
    "scaled after the bias": (f"{SCORES} t = Add(s, bias) m = Mul(t, half) {END}", "y"),
    "scaled by a tensor": (f"{SCORES} m = Mul(s, bias) {END}", "y"),
    "filled from a tensor": (f"{SCORES} m = Where(keep, s, bias) {END}", "y"),
    "guarded by another number": (f"{SCORES} m = Where(keep, s, never) {GUARDED_END.replace('zero', 'half')}", "y"),
}


@pytest.mark.parametrize("name", TILED)
def test_forms_that_are_tiled(name):
    kernels = compiled(TILED[name])
    assert "attention.softmax" in kernels
    assert "matmul.product" not in kernels
    assert kernels.count("movement.copy") == (name == "five axes")  # there the bias is spread over one of them


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_forms_that_are_left_alone(name):
    assert "attention.softmax" not in compiled(*LEFT_ALONE[name])


def test_operands_broadcast():
    model = parse("""(float[a,1,l,8] q, float[b,8,s] k, float[c,1,1,t,5] v, float[d,1,e,f] bias) => (y) {
        s = MatMul(q, k) m = Add(s, bias) p = Softmax(m) y = MatMul(p, v)
    }""")
    feeds = [
        {"q": normal(a, 1, n, 8), "k": normal(b, 8, s), "v": normal(c, 1, 1, 6, 5), "bias": normal(d, 1, e, f)}
        for a, b, c, d, n, s, e, f in [(2, 3, 2, 1, 5, 6, 1, 1), (1, 1, 1, 2, 1, 1, 5, 6)]
    ]
    assert "attention.softmax" in kernels_of(check(model, *feeds))


def test_heads_are_split_shared_and_merged_without_copies():
    def repeated(name):
        return f"""{name}1 = MatMul(x, w{name}) {name}2 = Reshape({name}1, two)
            {name}3 = Transpose<perm=[0,2,1,3]>({name}2) {name}4 = Unsqueeze({name}3, axis)
            {name}5 = Expand({name}4, spread) {name} = Reshape({name}5, six)"""

    model = parse(f"""(float[2,9,24] x) => (y) {{
        q1 = MatMul(x, wq) q2 = Reshape(q1, heads) q = Transpose<perm=[0,2,1,3]>(q2) {repeated("k")} {repeated("v")}
        {SCORES} p = Softmax(s) a = MatMul(p, v) t = Transpose<perm=[0,2,1,3]>(a) m = Reshape(t, merged)
        y = MatMul(m, wq)
    }}""")
    shapes = {"heads": [0, 0, 6, 4], "two": [0, 0, 2, 4], "spread": [1, 1, 3, 1, 1], "six": [2, 6, 9, 4]}
    weights = {"wq": normal(24, 24) / 5, "wk": normal(24, 8) / 5, "wv": normal(24, 8, seed=1)}
    with_constants(model, axis=[2], merged=[0, 0, 24], **shapes, **weights)
    kernels = kernels_of(check(model, {"x": normal(2, 9, 24)}))
    assert kernels == ["dense.product", "attention.softmax", "dense.product"]
