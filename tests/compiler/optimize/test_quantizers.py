"""Models that ONNX Runtime's own quantizers write."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from support import check, kernels_of, normal, parse, with_constants

NETWORK = """(float[n, 3, 12, 12] x) => (y) {
    [first] a = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)  [relu] b = Relu(a)
    [pool] c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    [main] d = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(c, w1, b1)  [side] e = Conv<strides = [2, 2]>(c, w2)
    [add] f = Add(d, e)  [depthwise] g = Conv<pads = [1, 1, 1, 1], group = 18>(f, w3)
    [gate] h = Sigmoid(g)  [mul] i = Mul(h, g)  [mean] j = GlobalAveragePool(i)  [flat] k = Flatten(j)
    [last] y = Gemm<transB = 1>(k, w4, b4) }"""


def network():
    shapes = [(10, 3, 3, 3), (18, 10, 3, 3), (18, 10, 1, 1), (18, 1, 3, 3), (7, 18)]
    weights = {f"w{index}": normal(*shape) / 4 for index, shape in enumerate(shapes)}
    return with_constants(parse(NETWORK), **weights, b0=normal(10), b1=normal(18), b4=normal(7))


def saved(model, folder):
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(model, folder / "float.onnx")
    return folder / "float.onnx", folder / "quantized.onnx"


def dynamic(model, folder, **options):
    source, target = saved(model, folder)
    options["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, target, reduce_range=True, **options)
    return onnx.load(target)


def operators_of(model):
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("per_channel", [False, True])
def test_an_encoder_layer(tmp_path, per_channel):
    model = parse("""(int32[1, n] ids, int32[1, n] segments, int32[1, n] mask) => (y) {
        [embed] x, lengths = com.microsoft.EmbedLayerNormalization<epsilon = 1e-5>(
            ids, segments, words, positions, kinds, gamma, beta, mask)
        [attend] a = com.microsoft.Attention<num_heads = 2>(x, qkv, bias, lengths)
        [project] y = MatMul(a, w) }""")
    tables = {"words": normal(20, 16), "positions": normal(9, 16), "kinds": normal(2, 16)}
    with_constants(model, **tables, gamma=normal(16), beta=normal(16, seed=1))
    with_constants(model, qkv=normal(16, 48) / 4, bias=normal(48), w=normal(16, 5))
    model = dynamic(model, tmp_path, per_channel=per_channel)
    assert {"QEmbedLayerNormalization", "QAttention", "MatMulInteger"} <= operators_of(model)
    feed = {"ids": [[3, 19, 0, 7, 7]], "segments": [[0, 0, 1, 1, 1]], "mask": [[1, 1, 1, 1, 0]]}
    compiled = check(model, {name: np.int32(rows) for name, rows in feed.items()}, tolerance=1e-4)
    assert kernels_of(compiled).count("low_precision.dense_bytes") == 2


@pytest.mark.parametrize("per_channel", [False, True])
def test_an_lstm(tmp_path, per_channel):
    model = parse("""(float[n, 2, 6] x) => (y, h, c) {
        [lstm] y, h, c = LSTM<hidden_size = 8, direction = "bidirectional">(x, w, r, b) }""")
    with_constants(model, w=normal(2, 32, 6) / 3, r=normal(2, 32, 8) / 3, b=normal(2, 64))
    model = dynamic(model, tmp_path, per_channel=per_channel)
    assert "DynamicQuantizeLSTM" in operators_of(model)
    check(model, {"x": normal(4, 2, 6)}, tolerance=2e-2)  # ONNX Runtime also rounds the activations to 8 bits


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
@pytest.mark.parametrize("format", ["QDQ", "QOperator"])
def test_a_calibrated_network(tmp_path, format, activations, per_channel):
    feed = {"x": normal(4, 3, 12, 12)}
    feeds = iter([feed])
    source, target = saved(network(), tmp_path)
    quantization.quantize_static(
        source,
        target,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quant_format=quantization.QuantFormat[format],
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
        reduce_range=True,
    )
    compiled = check(onnx.load(target), feed, tolerance=2 / 255)  # one level of the output, where a tie falls otherwise
    kernels = kernels_of(compiled)
    assert (kernels.count("low_precision.convolve_bytes"), kernels.count("low_precision.dense_bytes")) == (2, 2)


def test_a_network_that_quantizes_as_it_runs(tmp_path):
    model = dynamic(network(), tmp_path, weight_type=quantization.QuantType.QUInt8)
    assert "ConvInteger" in operators_of(model)
    check(model, {"x": normal(2, 3, 12, 12)}, tolerance=2e-3)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("format", ["QDQ", "QOperator"])
def test_four_bit_weights(format, symmetric):
    model = parse("(int64[n] ids) => (y) { [pick] x = Gather(table, ids)  [project] y = MatMul(x, w) }")
    quantizer = MatMulNBitsQuantizer(
        with_constants(model, table=normal(9, 160), w=normal(160, 110)),
        block_size=32,
        is_symmetric=symmetric,
        quant_format=quantization.QuantFormat[format],
        op_types_to_quantize=("MatMul",) if format == "QDQ" else ("MatMul", "Gather"),
    )
    quantizer.process()
    compiled = check(quantizer.model.model, {"ids": np.array([8])}, {"ids": np.arange(40) % 9})
    assert "block_quantized.product" in kernels_of(compiled)
