"""The bodies that ONNX's schemas give, for operators that have no function here. Only these need `onnx`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from bbrt.compiler.frontend.importing import Importer
from bbrt.compiler.frontend.messages import ModelProto, converted
from bbrt.compiler.frontend.passes.captures import lift_captures
from bbrt.compiler.frontend.passes.expand import expand
from bbrt.compiler.frontend.passes.validate import validate
from bbrt.compiler.frontend.reading import Source
from bbrt.compiler.frontend.schemas import installed_opset, installed_schema
from bbrt.compiler.ir.checks import fixed_size
from bbrt.compiler.ir.elements import OBJECT
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.primitives.views import reshape
from bbrt.errors import ModelError

if TYPE_CHECKING:
    from onnx import FunctionProto


def _function_of(node: Node) -> FunctionProto:
    schema: Any = installed_schema(node.op)  # onnx's stubs omit its functions
    import onnx

    versions = schema.function_opset_versions + schema.context_dependent_function_opset_versions
    version = max((each for each in versions if each <= node.op.opset), default=min(versions))
    if version in schema.function_opset_versions:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    names = [f"input{index}" if value else "" for index, value in enumerate(node.inputs)]
    proto = onnx.helper.make_node(node.op.name, names, [value.name for value in node.outputs], domain=node.op.domain)
    for name, attribute in node.attributes.items():
        if name not in schema.attributes:
            raise ModelError(f"it has no attribute {name!r}")
        kind: Any = int(schema.attributes[name].type)
        if isinstance(attribute, np.ndarray):
            attribute = onnx.numpy_helper.from_array(attribute)
        elif kind == onnx.AttributeProto.TYPE_PROTO:
            attribute = converted(attribute, onnx.TypeProto)
        proto.attribute.append(onnx.helper.make_attribute(name, attribute, attr_type=kind))
    types = [
        onnx.helper.make_tensor_type_proto(
            value.element, [size if isinstance(size, int) else None for size in value.shape]
        )
        if value and value.element != OBJECT
        else onnx.TypeProto()
        for value in node.inputs
    ]
    encoded = [each.SerializeToString() for each in types]
    try:
        body = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), encoded)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
        raise ModelError(str(error)) from None
    return onnx.FunctionProto.FromString(body)


def function_body(node: Node, inputs: list[Value]) -> Graph:
    """The body of `node` for these lowered inputs, ready to be lowered on those that are not None.

    It may replace some of `inputs`, by views that show their sizes as numbers.
    """
    call = Node(node.op, inputs, [Value(name=value.name) for value in node.outputs], node.attributes, node.sources)
    function = _function_of(call)
    # A schema gives no body if it needs a size that is open. That is most likely in the weights, the second input.
    waiting = [index for index, value in enumerate(inputs) if value and not isinstance(value.size, int)]
    while not function.output and waiting:
        index = min(waiting, key=lambda index: (index != 1, -index))
        waiting.remove(index)
        inputs[index] = reshape(inputs[index], [fixed_size(size, "a size") for size in inputs[index].shape])
        function = _function_of(call)
    call.inputs = [value and Value() for value in inputs]
    opsets = {"": installed_opset(), node.op.domain: node.op.opset}
    body = Importer(Source(ModelProto()), opsets).call(function, call)
    body.inputs = [value for value in call.inputs if value]
    expand(body)
    lift_captures(body)
    validate(body)
    return body
