"""The benchmark models that are written by hand."""

from pathlib import Path

import numpy as np
import onnx

from benchmarks.graphs import parse, weights
from benchmarks.sources import cached


@cached
def add(path: Path) -> None:
    onnx.save(parse("float[n] a, float[n] b", "y = Add(a, b)"), path)


@cached
def mlp(path: Path) -> None:
    body = """
        first = Gemm(x, weight1, bias1)
        hidden1 = Relu(first)
        second = Gemm(hidden1, weight2, bias2)
        hidden2 = Relu(second)
        logits = Gemm(hidden2, weight3, bias3)
        y = Softmax(logits)
    """
    constants: dict[str, np.ndarray] = {}
    for layer, (rows, columns) in enumerate([(64, 128), (128, 128), (128, 10)], start=1):
        constants |= {f"weight{layer}": weights(rows, columns), f"bias{layer}": weights(columns)}
    onnx.save(parse("float[n,64] x", body, constants), path)


@cached
def chain(path: Path) -> None:
    body = """
        product = Mul(a, b)
        shifted = Add(product, half)
        squashed = Tanh(shifted)
        difference = Sub(a, b)
        square = Mul(difference, difference)
        positive = Add(square, one)
        root = Sqrt(positive)
        quotient = Div(squashed, root)
        gate = Sigmoid(b)
        gated = Mul(quotient, gate)
        residual = Add(gated, a)
        y = Relu(residual)
    """
    onnx.save(parse("float[n] a, float[n] b", body, {"half": np.float32(0.5), "one": np.float32(1)}), path)
