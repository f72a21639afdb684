"""bbrt as an `onnx.backend.base.Backend`. The module itself serves as one, as ONNX's test runner expects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import bbrt
from bbrt.errors import InputError, ModelError


class BackendRep(base.BackendRep):
    """A compiled model, which is `model`."""

    def __init__(self, model: bbrt.Model) -> None:
        self.model = model

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes a list of inputs, a dict by name or one array. The result can be indexed by position or by name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in self.model.inputs]
            if len(values) != len(names):
                raise InputError(f"{len(values)} inputs were given, but the model takes {len(names)}: {names}")
            inputs = dict(zip(names, values))
        results = self.model.run(inputs, **options)
        names = list(options.get("outputs") or [port.name for port in self.model.outputs])
        return base.namedtupledict("Outputs", names)(*(results[name] for name in names))


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        item = _type_of(value[0] if value else np.float32(0))
        for axis in item.tensor_type.shape.dim:
            axis.Clear()
        return helper.make_sequence_type_proto(item)
    array = np.asarray(value)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        """Compiles a model. The options are those of `bbrt.compile`."""
        if not cls.supports_device(device):
            raise ModelError(f"bbrt runs on the device 'CPU', not {device!r}")
        # ONNX's test runner passes its own tolerances along with the backend's options.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return BackendRep(bbrt.compile(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, in the newest opset unless `opset_version` names another."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise InputError(f"{len(inputs)} inputs were given, but the node takes {len(names)}: {names}")
        feed = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_value_info(name, _type_of(value)) for name, value in feed.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        newest = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
        versions = newest | {node.domain: options.pop("opset_version", newest.get(node.domain, 1))}
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*pair) for pair in versions.items()])
        return cls.run_model(model, feed, device, **options)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
