"""Small ONNX models from ONNX's text syntax."""

from collections.abc import Mapping

import numpy as np
import onnx
from numpy.typing import ArrayLike


def parse(inputs: str, body: str, constants: Mapping[str, ArrayLike] | None = None, opset: int = 18) -> onnx.ModelProto:
    """Build a model such as `parse("float[n,4] x", "y = Relu(x)")`. Its outputs are those of its last node."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> main ({inputs}) => () {{ {body} }}')
    graph = model.graph
    for name, value in (constants or {}).items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in graph.node[-1].output)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def weights(*shape: int, fan_in: int | None = None) -> np.ndarray:
    """Seeded weights, scaled so that a sum over `fan_in` of them (the first axis by default) stays near 1."""
    values = np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)
    return values * (fan_in or shape[0]) ** -0.5
