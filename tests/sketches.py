"""The shortest way to write a model."""

import onnx
from support import parse, with_constants


def sketch(inputs, body, constants=None):
    """A model such as `sketch("float[n] x", "y = Relu(x)")`. Its outputs are those of its last node."""
    model = with_constants(parse(f"({inputs}) => () {{ {body} }}"), **constants or {})
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in model.graph.node[-1].output)
    return model
