"""What ONNX's own cases leave out: open sizes, stored weights, float64 and bad input."""

import numpy as np
import pytest
from support import check, kernels_of, normal, parse, peer, single

import bbrt

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@pytest.mark.parametrize("open_axes", [False, True])
@pytest.mark.parametrize("mask", [None, normal(5, 12), normal(2, 1, 5, 12) > -1])
def test_attention_with_a_past(open_axes, mask):
    inputs = [normal(2, 5, 32), normal(2, 5, 16), normal(2, 5, 6), mask, normal(2, 2, 7, 8), normal(2, 2, 7, 3)]
    attributes = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "softcap": 3.0}
    compiled = check(*single("Attention", inputs, outputs=3, opset=23, open_axes=open_axes, **attributes))
    assert "attention.softmax" in kernels_of(compiled)


def test_attention_in_float64_agrees_with_the_kernel():
    inputs = [normal(2, 4, 6, 8), normal(2, 2, 9, 8), normal(2, 2, 9, 5), normal(6, 8), None, None, np.array([8, 3])]
    attributes = {"opset": 25, "is_causal": 1, "left_window_size": 3, "open_axes": True}
    model, feed = single("Attention", inputs, **attributes)
    wide = [x.astype(np.float64) if x is not None and x.dtype == np.float32 else x for x in inputs]
    expected = bbrt.compile(model)(**feed)
    assert not expected[1, :, :3].any()  # these queries come before every key
    check(*single("Attention", wide, **attributes), expected=[expected.astype(np.float64)])


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(1, 3, 2, 4), (1, 2, 2, 4), (1, 2, 2, 4)], {}, "3 query heads cannot share 2 key heads"),
        ([(1, 2, 2, 4), (1, 2, 2, 5), (1, 2, 2, 4)], {}, "head sizes"),
        ([(1, 2, 8)] * 3, {}, "positive number of heads"),
        ([(1, 2, 8)] * 3, {"q_num_heads": 3, "kv_num_heads": 3}, "8 does not divide into 3 heads"),
        ([(1, 2, 2, 4)] * 3 + [(2, 3)], {}, "the mask covers 3 keys"),
    ],
)
def test_attention_names_what_is_wrong(shapes, attributes, message):
    with pytest.raises(bbrt.ModelError, match=message):
        bbrt.compile(single("Attention", [normal(*shape) for shape in shapes], opset=23, **attributes)[0])


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("open_axes", [False, True])
def test_rotary_embedding(interleaved, open_axes):
    inputs = [normal(2, 3, 20), normal(9, 3), normal(9, 3, seed=1), np.array([[0, 8, 2], [5, 5, 1]])]
    attributes = {"interleaved": interleaved, "num_heads": 2, "rotary_embedding_dim": 6}
    check(*single("RotaryEmbedding", inputs, opset=23, open_axes=open_axes, **attributes))


def test_a_chain_joins_a_product_of_inputs():
    model = parse("(float[b,m,k] x, float[k,n] w) => (y) { p = MatMul(x, w) t = Tanh(p) y = Transpose(t) }")
    feeds = [{"x": normal(2, rows, 40) / 6, "w": normal(40, columns)} for rows, columns in [(1, 9), (90, 2), (70, 80)]]
    assert "elementwise.chain" not in kernels_of(check(model, *feeds))


def test_results_do_not_depend_on_the_thread_count():
    cell = [normal(9, 30, 16), normal(1, 128, 16), normal(1, 128, 32)]
    for model, feed in [
        single("Attention", [normal(1, 3, 300, 16, seed=seed) for seed in range(3)], opset=23, is_causal=1),
        single("LSTM", cell, hidden_size=32),
        single("MatMul", [normal(300, 300), normal(300, 200)]),
        single("MatMul", [normal(150, 150, dtype=np.float64)] * 2),
    ]:
        np.testing.assert_array_equal(*(bbrt.compile(model, threads=threads)(**feed) for threads in (1, 3)))


def recurrent_inputs(cell, directions, size=19):
    rows = GATES[cell] * size
    inputs = [normal(5, 3, 4), normal(directions, rows, 4) / 2, normal(directions, rows, size) / 5]
    inputs += [normal(directions, 2 * rows) / 2, np.array([5, 2, 4], np.int32), normal(directions, 3, size)]
    return inputs + [normal(directions, 3, size, seed=1), normal(directions, 3 * size)] * (cell == "LSTM")


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("cell", "attributes"),
    [
        ("RNN", {"clip": 0.8}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.8}),
        ("LSTM", {"clip": 0.8}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_recurrent_cells(cell, attributes, direction):
    inputs = recurrent_inputs(cell, 1 + (direction == "bidirectional"))
    attributes = attributes | {"outputs": 2 + (cell == "LSTM"), "direction": direction, "hidden_size": 19}
    stored = check(*single(cell, inputs, constants=[1, 2, 3, 7], **attributes))
    assert kernels_of(stored).count("dense.product") == kernels_of(stored).count("recurrent.sequence") == 1
    model, feed = single(cell, inputs, open_axes=True, **attributes)
    check(model, feed)
    wide = [x.astype(np.float64) if x.dtype == np.float32 else x for x in inputs]
    check(*single(cell, wide, **attributes), expected=[y.astype(np.float64) for y in peer(model, feed)])


def test_only_activations_with_parameters_use_them_up():
    names = ["HardSigmoid", "Tanh", "LeakyRelu", "Sigmoid", "ScaledTanh", "Softsign"]
    attributes = {"activations": names, "activation_alpha": [0.3, 0.1, 0.7], "activation_beta": [0.4, 1.2]}
    check(*single("LSTM", recurrent_inputs("LSTM", 2), direction="bidirectional", hidden_size=19, **attributes))


def test_recurrent_with_the_batch_first():
    inputs = recurrent_inputs("GRU", 2)
    attributes = {"direction": "bidirectional", "hidden_size": 19, "outputs": 2}
    y, last = peer(*single("GRU", inputs, **attributes))
    inputs[0], inputs[5] = inputs[0].swapaxes(0, 1), inputs[5].swapaxes(0, 1)
    check(*single("GRU", inputs, layout=1, **attributes), expected=[y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "bidirectional"}, "the shape of W"),
        ({"hidden_size": 18}, "hidden_size"),
        ({"activations": ["Gelu"]}, "no activation 'Gelu'"),
        ({"depth": 2}, "depth"),
    ],
)
def test_recurrent_names_what_is_wrong(attributes, message):
    with pytest.raises(bbrt.ModelError, match=message):
        bbrt.compile(single("RNN", recurrent_inputs("RNN", 1), **attributes)[0])


EQUATIONS = {
    "ij,jk": [(3, 4), (4, 5)],
    "ba": [(2, 3)],
    "aB,Bc": [(2, 3), (3, 4)],
    "iii->i": [(3, 3, 3)],
    "iji": [(3, 2, 3)],
    "i,j->ji": [(3,), (4,)],
    ",ij->": [(), (2, 3)],
    "ij,ij->": [(2, 3), (2, 3)],
    "...ij,...jk->...ki": [(2, 1, 3, 4), (5, 4, 2)],
    "a...b, b... -> ...a": [(2, 3, 4), (4, 3)],
    "ij,jk,k->i": [(3, 4), (4, 5), (5,)],
    "ab,ac,ad->bcd": [(2, 3), (2, 4), (2, 5)],
    "bsnd,ndh->bsh": [(2, 3, 4, 5), (4, 5, 6)],
    "ijx,jky->ki": [(2, 1, 3), (4, 5, 2)],
    "ij,jk->ik": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_einsum(equation, dtype):
    inputs = [(normal(*shape, seed=seed) * 3).astype(dtype) for seed, shape in enumerate(EQUATIONS[equation])]
    expected = [np.einsum(equation, *inputs)]
    check(*single("Einsum", inputs, equation=equation, open_axes=True), expected=expected)
    check(*single("Einsum", inputs, constants=[1], equation=equation), expected=expected)


@pytest.mark.parametrize("equation", ["ij", "ij,k", "ij,jk->x", "ij,jk->ii", "i?,jk", "ij,ik", "ii,jk", "......,jk"])
def test_einsum_refuses_a_bad_equation(equation):
    with pytest.raises(bbrt.ModelError, match="Einsum"):
        bbrt.compile(single("Einsum", [normal(2, 3), normal(3, 4)], equation=equation)[0])
