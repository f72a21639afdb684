import numpy as np
import pytest
from encoders import FEEDS, encoder, flat_product, plain_product
from support import check, normal, parse, with_constants

import bbrt


def results_of(compiled, kernel):
    lines = [line for line in compiled.program.listing if line.startswith(kernel)]
    return [line.partition(" -> ")[2].partition("]")[0].removeprefix("float32[") for line in lines]


def head(selection, outputs="y", inputs=""):
    text = f"""(float[b, s, 8] x{inputs}) => ({outputs})
    <int64[1] axis = {{1}}, int64[1] start = {{-2}}, int64[1] end = {{{2**63 - 1}}}, int64 last = {{-1}},
     int64[3] few = {{2, 0, -1}}> {{ h = MatMul(x, w) t = Tanh(h) logits = Add(t, x) {selection} }}"""
    return with_constants(parse(text), w=normal(8, 8))


@pytest.mark.parametrize("product", [plain_product, flat_product])
def test_the_last_layer_runs_on_one_token(product):
    compiled = check(encoder("last", product=product), *FEEDS)
    assert results_of(compiled, "attention") == ["b, s, 2, 8", "b, 1, 2, 8"]
    assert "s" not in "".join(results_of(compiled, "dense")[-2:])


@pytest.mark.parametrize(
    ("selection", "rows"),
    [
        ("y = Gather<axis=1>(logits, last)", "b, 1, 8"),
        ("y = Gather<axis=1>(logits, few)", "b, 3, 8"),
        ("y = Gather<axis=0>(logits, last)", "1, s, 8"),
        ("y = Slice(logits, start, end, axis)", None),
        ("y = Gather<axis=2>(logits, last)", "b, s, 8"),
        ("p = Softmax<axis=1>(logits) y = Gather<axis=1>(p, last)", "b, s, 8"),
        ("a = Gather<axis=1>(logits, last) c = Gather<axis=1>(h, start) y = Mul(a, c)", "b, s, 8"),
    ],
)
def test_selections(selection, rows):
    [found] = results_of(check(head(selection), {"x": normal(1, 3, 8)}, {"x": normal(2, 9, 8)}), "dense")
    assert found == rows if rows else found != "b, s, 8"


def test_indices_that_are_an_input():
    model = head("y = Gather<axis=1>(logits, at)", inputs=", int64[2] at")
    assert results_of(check(model, {"x": normal(2, 5, 8), "at": np.array([3, -5])}), "dense") == ["b, 2, 8"]


def test_a_value_that_is_also_an_output_stays_whole():
    compiled = check(head("y = Gather<axis=1>(logits, last)", "y, t"), {"x": normal(2, 5, 8)})
    assert results_of(compiled, "dense") == ["b, s, 8"]


def test_a_causal_query_keeps_its_place():
    text = """(float[b, 2, s, 4] x) => (y) <int64 at = {-2}> {
        a = Attention<is_causal=1>(x, x, x) y = Gather<axis=2>(a, at) }"""
    assert results_of(check(parse(text, opset=23), {"x": normal(2, 2, 7, 4)}), "attention") == ["b, 1, 2, 4"]


def test_a_position_that_does_not_exist_is_still_named():
    with pytest.raises(bbrt.Error, match="index -1 is out of range"):
        bbrt.compile(head("y = Gather<axis=1>(logits, last)")).run({"x": normal(2, 0, 8)})
