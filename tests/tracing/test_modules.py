import ast
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, normal, parse, peer, with_constants
from tracing_support import like_numpy, same

import bbrt
from bbrt import f32, op
from bbrt.tracing import operators
from bbrt.tracing.recording import is_tracing, record_node, tagged

X, W, B = normal(3, 8), normal(8, 4), normal(4)


@bbrt.module
def dense(x, w, b):
    return np.maximum(x @ w + b, 0)


def test_ports_and_shapes():
    model = bbrt.trace(lambda x, layer: {"y": dense(b=layer["b"], x=x, w=layer["w"])}, f32["n", 8], {"w": W, "b": B})
    compiled = bbrt.compile(model)
    assert [port.name for port in compiled.inputs] == ["x", "layer.w", "layer.b"]
    assert [(port.name, port.shape) for port in compiled.outputs] == [("y", ("n", 4))]
    assert list(model.functions[0].input) == ["x", "w", "b"]
    assert_close(compiled(X, W, B), dense(X, W, B))
    like_numpy(dense, X, W, B)


def test_sizes_of_one_name_must_be_equal():
    model = bbrt.compile(bbrt.trace(lambda a, b: (a, b.sum()), f32["n"], f32["n"]))
    with pytest.raises(bbrt.InputError, match="one name"):
        model(normal(3), normal(4))


def test_functions_are_shared_only_for_one_body_and_type():
    def scaling(factor):
        @bbrt.module
        def scale(x):
            return x * factor

        return scale

    def function(x, y):
        return scaling(2)(scaling(2)(x)), scaling(3)(x), scaling(2)(y)

    assert len(bbrt.trace(function, X, B).functions) == 3
    like_numpy(function, X, B)


def test_modules_capture_outer_values_and_store_weights_once():
    weights = normal(8, 16)

    def function(x):
        inner = bbrt.module(lambda y: {"sum": (y + x) @ weights, "same": y, "count": 2})
        outer = bbrt.module(lambda y: inner(y)["sum"] * inner(y)["count"] + inner(y * 2)["same"] @ weights)
        return outer(x) + x @ weights

    like_numpy(function, X)
    assert bbrt.trace(function, X).ByteSize() < 2 * weights.nbytes + 1500


def test_port_names_never_collide_with_temporaries():
    def function(add, constant, output):
        return {"mul": (add + 1) * constant * output, "add_1": add + 2, "again": add}

    like_numpy(function, X, X + 1, X + 2)
    like_numpy(bbrt.module(function), X, X + 1, X + 2)
    with pytest.raises(bbrt.TraceError, match="rename 'x'"):
        bbrt.trace(lambda x: {"x": x + 1}, X)


def test_errors_and_profiles_show_the_path_of_modules():
    block = bbrt.module(lambda x, w: dense(dense(x, w, 0.5), w, 0.5))
    with pytest.raises(bbrt.TraceError, match=r"lambda/dense/MatMul.*inner sizes.*test_modules.py"):
        bbrt.trace(block, X, W)
    assert not is_tracing()
    assert "lambda/dense_1/MatMul" in bbrt.compile(bbrt.trace(block, X, f32[8, 8])).explain()


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, "bbrt.cond"),
        (lambda x: np.fft.fft(x), "bbrt.op"),
        (lambda x: np.array([x, x]), "np.stack|no fixed length"),
        (lambda x: x.__setitem__(0, 1), r"x\.at"),
        (lambda x: np.ones(8).__iadd__(x), "a = a \\+ x"),
        (lambda x: len(x), r"shape\[0\]"),
        (lambda x: np.sum(x, initial=1), "initial"),
        (lambda x: x.sum(axis=2), "rank 2"),
        (lambda x: x[:, 8], "out of range"),
        (lambda x: x & 1.0, "not defined"),
        (lambda x: op.Relu(x, alpha=1), "alpha"),
    ],
)
def test_mistakes_say_what_to_use(function, advice):
    with pytest.raises(bbrt.TraceError, match=advice) as caught:
        bbrt.trace(function, f32["n", 8])
    assert "test_modules.py" in str(caught.value)


def test_a_value_cannot_leave_its_trace_or_module():
    kept = []
    bbrt.trace(kept.append, X)
    with pytest.raises(bbrt.TraceError, match="another trace"):
        bbrt.trace(lambda x: x + kept[0], X)
    with pytest.raises(bbrt.TraceError, match="has ended"):
        bbrt.trace(lambda x: (bbrt.module(kept.append)(x), kept[1] + 1), X)


def test_a_constant_is_what_the_array_held_when_it_was_used():
    def function(x):
        table = np.ones(8, np.float32)
        first = x + table
        table += 1
        return first * table

    like_numpy(function, X)


def test_own_nodes_and_tags():
    def function(x):
        with tagged({"side": "left"}):
            record_node("Note", [x + 1], [x.value.type], {"text": "hello"}, effect=True)
        return -x

    nodes = bbrt.trace(function, X).graph.node
    found = [(node.domain, node.op_type, [each.value for each in node.metadata_props]) for node in nodes]
    assert found == [("", "Add", ["left"]), ("bbrt", "Note", ["left"]), ("", "Neg", [])]


def test_jit_compiles_once_for_each_signature():
    traces = []

    @bbrt.jit
    def function(pair, rate, axis=0):
        traces.append(axis)
        return {"total": (pair[0] * rate).sum(axis), "rest": [pair[1], None]}

    for rate, axis in ((0.5, 0), (2.0, 0), (2.0, 1), (3.0, 1)):
        same(function((X, B), rate, axis=axis), {"total": (X * rate).sum(axis), "rest": [B, None]})
    assert traces == [0, 1]
    assert function((X.astype(np.float64), B), 1.0)["total"].dtype == np.float64
    with pytest.raises(bbrt.TraceError, match="found a set"):
        function((X, B), {1})


def test_any_operator():
    x, w = normal(1, 2, 6, 6), normal(3, 2, 3, 3)

    def function(x):
        values, places = op.TopK(op.Clip(op.LeakyRelu(x, alpha=1), max=0.5), [2], axis=1)
        chosen = op.If(x.sum() > 0, then_branch=lambda: x + 1, else_branch=lambda: x - 1)
        total = op.Loop(3, True, x, body=lambda counter, going, y: (going, y + x), outputs=1)
        parts = op.Split(op.Reshape(x, [x.shape[0], -1]), [70, 2], axis=1)
        return values, places, chosen, total, *parts, op.Cast(x, to=bbrt.i32), op.RMSNormalization(x, w.ravel()[:6])

    model = bbrt.trace(function, f32["n", 2, 6, 6])
    onnx.checker.check_model(model, full_check=True)
    same(bbrt.compile(model)(x), peer(model, {"x": x}))
    assert_close(op.Relu(x), np.maximum(x, 0))


def test_the_stubs_name_real_operators_and_their_arguments():
    for text in (Path(bbrt.__file__).with_name("op.pyi").read_text(), operators.stubs()):
        functions = {node.name: node.args for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)}
        assert len(functions.keys() & dir(op)) > 200
        assert [each.arg for each in functions["Conv"].args] == ["X", "W", "B"]
        assert "strides" in [each.arg for each in functions["Conv"].kwonlyargs]


def old_model():
    text = "(float[n, 8] x) => (float[n, 1, 4] y) { h = MatMul(x, w) s = Softmax(h) y = Unsqueeze<axes=[1]>(s) }"
    return with_constants(parse(text, opset=11), w=W)


def test_an_imported_model_of_an_older_opset(tmp_path):
    onnx.save(old_model(), tmp_path / "old.onnx")
    net = bbrt.from_onnx(tmp_path / "old.onnx")
    (expected,) = peer(old_model(), {"x": X * 2})
    like_numpy(lambda x: net(x * 2)[:, 0], X, expected=expected[:, 0], open_axes=[False])
    assert_close(net(x=X, w=net.weights["w"] * 2), expected)
    with pytest.raises(bbrt.TraceError, match="inputs are"):
        net(X, X)
    with pytest.raises(bbrt.TraceError, match="input 'x'"):
        net(X > 0)


encode = bbrt.Slot("encode", returns=f32["n", 4])


def product(x):
    return x @ W


def with_slot():
    return bbrt.trace(lambda x: encode(x) + encode(x=x * 2), f32["n", 8])


@pytest.mark.parametrize("kind", ["module", "model", "function"])
def test_what_fills_a_slot(kind, tmp_path):
    filling = {"module": bbrt.module(product), "model": bbrt.trace(product, f32["m", 8]), "function": product}[kind]
    model = bbrt.compile(with_slot(), bind={"encode": filling})
    assert ("host" in model.explain()) == (kind == "function")
    model.save(path := tmp_path / "model.bbrt")
    bind = {"encode": product} if kind == "function" else None
    for each in (model, bbrt.load(path, bind=bind), bbrt.compile(path, bind=bind), pickle.loads(pickle.dumps(model))):
        assert_close(each(X), 3 * X @ W)
    if bind:
        with pytest.raises(bbrt.ModelError, match="encode"):
            bbrt.load(path)


def test_slots_with_bundles_and_sizes_of_their_own():
    data = bbrt.Slot("data", returns={"x": f32["rows", 2], "y": (bbrt.i64["rows"], f32[None])})
    log, seen = bbrt.Slot("log"), []

    def function():
        batch = data()
        log({"rows": batch["x"].shape[0]})
        return batch["x"].sum(1) * batch["y"][0].astype(f32) + batch["y"][1].sum()

    sizes = iter([3, 0, 5])

    def batch():
        rows = next(sizes)
        return {"y": (np.arange(rows), [1, 2]), "x": np.ones((rows, 2))}

    model = bbrt.compile(bbrt.trace(function), bind={"data": batch, "log": seen.append})
    for rows in (3, 0, 5):
        assert_close(model(), np.arange(rows, dtype=np.float32) * 2 + 3)
    assert seen == [{"rows": 3}, {"rows": 0}, {"rows": 5}]


def test_slots_are_checked():
    other = bbrt.Slot("other", returns=f32[()])
    with pytest.raises(bbrt.ModelError, match=r"'encode', 'other'"):
        bbrt.compile(bbrt.trace(lambda x: encode(x) + other(), f32["n", 8]))
    with pytest.raises(bbrt.ModelError, match="'typo'"):
        bbrt.compile(with_slot(), bind={"encode": product, "typo": product})
    for wrong in (bbrt.module(lambda x: x), bbrt.trace(product, bbrt.f64[3, 8]), bbrt.trace(dense, X, W, B), 3):
        with pytest.raises(bbrt.ModelError, match=r"encode|expected a path, bytes"):
            bbrt.compile(with_slot(), bind={"encode": wrong})
    for wrong in (lambda x: x, lambda x: product(x)[1:], lambda x: product(x) > 0, lambda x: None, lambda x: 1 / 0):
        with pytest.raises(bbrt.RunError, match="slot 'encode'"):
            bbrt.compile(with_slot(), bind={"encode": wrong})(X)
