"""The benchmark models that are quantized here, by ONNX Runtime's tools."""

from pathlib import Path
from types import SimpleNamespace

import onnx

from benchmarks import exports, feeds
from benchmarks.sources import cached


def _calibrate(source: Path, path: Path) -> None:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    calibration = iter(feeds.images(4, 224, 224)())
    quantize_static(
        source,
        path,
        SimpleNamespace(get_next=lambda: next(calibration, None)),
        quant_format=QuantFormat.QDQ,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        per_channel=True,
        # With full-range weights ONNX Runtime's sums saturate on CPUs without VNNI, and it is the reference.
        reduce_range=True,
    )


@cached
def resnet18_qdq(path: Path) -> None:
    _calibrate(exports.resnet18(), path)


@cached
def resnet50_qdq(path: Path) -> None:
    _calibrate(exports.resnet50(), path)


@cached
def mobilenet_v2_qdq(path: Path) -> None:
    _calibrate(exports.mobilenet_v2(), path)


@cached
def distilbert_int8(path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(exports.distilbert(), path, reduce_range=True)


def _split_gemms(graph: onnx.GraphProto) -> None:
    """GPT-2's layers export as plain Gemm nodes, but the 4-bit quantizer takes only MatMul."""
    nodes = []
    for node in graph.node:
        if node.op_type == "Gemm":
            product = f"{node.name}_product"
            nodes.append(onnx.helper.make_node("MatMul", node.input[:2], [product], product))
            nodes.append(onnx.helper.make_node("Add", [product, node.input[2]], node.output, node.name))
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


@cached
def distilgpt2_4bit(path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(exports.distilgpt2())
    _split_gemms(model.graph)
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
