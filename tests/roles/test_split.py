import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import bbrt

MODEL = """
<ir_version: 10, opset_import: ["": 21]>
model (float[n,2] x, float[n,2] late, bool flag) => (float[n,2] early, float[n,2] y)
<float[2,2] first = {1, 2, 3, 4}, float[2,2] second = {0, 1, -1, 2}, float[2] both = {5, 6}> {
    bias = Neg(both)
    product = MatMul(x, first)
    skip = Add(product, bias)
    early = Relu(skip)
    items = SequenceConstruct(early, skip)
    zero = Constant<value_int = 0>()
    item = SequenceAt(items, zero)
    hidden = Tanh(item)
    deeper = MatMul(hidden, second)
    joined = Sum(deeper, late, bias)
    y = If(flag) <then_branch = a () => (float[n,2] r) { r = Add(joined, skip) },
                  else_branch = b () => (float[n,2] s) { s = Neg(joined) }>
}"""


def names(items):
    return [each.name for each in items]


def test_each_half_has_its_own_weights_and_the_rest_is_carried_across():
    front, back = bbrt.split(onnx.parser.parse_model(MODEL), at=["hidden"])
    assert names(front.graph.initializer) == ["first", "both"]
    assert names(back.graph.initializer) == ["second", "both"]
    assert names(front.graph.output) == names(back.graph.input) == ["hidden", "late", "flag", "skip", "early"]


@pytest.mark.parametrize("at", ["x", "bias", "skip", "items", "hidden", "joined", "y", ["product", "deeper"]])
def test_the_halves_equal_the_whole(at):
    model = onnx.parser.parse_model(MODEL)
    x, late = np.random.default_rng(0).normal(size=(2, 3, 2)).astype("f")
    feed = {"x": x, "late": late, "flag": np.array(True)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for half in bbrt.split(model, at):
        onnx.checker.check_model(half, full_check=True)
        feed = bbrt.compile(half).run(feed)
    np.testing.assert_allclose(list(feed.values()), expected, rtol=1e-5, atol=1e-6)


def test_a_random_value_crosses_and_is_not_drawn_twice():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        model (float[2] x) => (float[2] y) { noise = RandomNormal<shape = [2]>() h = Add(x, noise) y = Sub(h, noise) }
        """)
    assert names(bbrt.split(model, "h")[1].graph.input) == ["h", "noise"]


@pytest.mark.parametrize(("at", "words"), [(["hiden"], r"no tensor 'hiden'; it has \['hidden'"), ([], "at least one")])
def test_a_bad_cut_is_named(at, words):
    with pytest.raises(bbrt.ModelError, match=words):
        bbrt.split(onnx.parser.parse_model(MODEL), at)
