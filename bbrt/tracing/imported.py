"""Existing ONNX models, called inside a trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import onnx
import onnx.version_converter

from bbrt.compiler import prepare
from bbrt.compiler.frontend.editing import function_of, required_inputs, whole_model
from bbrt.compiler.frontend.importing import opsets_of
from bbrt.compiler.frontend.lower import Lowering
from bbrt.compiler.frontend.passes.validate import validate
from bbrt.compiler.frontend.ports import declared_sizes
from bbrt.compiler.frontend.reading import Source
from bbrt.compiler.ir.building import Compilation, building
from bbrt.compiler.ir.checks import same_size
from bbrt.errors import InputError
from bbrt.program import dtype_of
from bbrt.tracing.errors import TraceError
from bbrt.tracing.jitting import also_outside_traces
from bbrt.tracing.recording import blamed, current, is_tracing, record_node, traced
from bbrt.tracing.values import Traced
from bbrt.tracing.weights import Weights
from bbrt.tracing.writing import LARGEST_INLINE, MODULE_DOMAIN, define


def _without_weights(model: onnx.ModelProto, names: Mapping[str, Any]) -> onnx.ModelProto:
    """A copy in which the named initializers are inputs, after the others."""
    graph = model.graph
    ports = {
        each.name: onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims)
        for each in graph.initializer
    }
    kept = [each for each in graph.initializer if each.name not in names]
    inputs = [*required_inputs(graph), *(ports[name] for name in names)]
    bare = onnx.helper.make_graph(graph.node, "model", inputs, graph.output, kept)
    bare.sparse_initializer.extend(graph.sparse_initializer)
    opsets = [onnx.helper.make_opsetid(*pair) for pair in opsets_of(model.opset_import).items()]
    return onnx.ModelProto(graph=bare, opset_import=opsets, ir_version=max(model.ir_version, 4))


def _converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Other runtimes need one opset throughout a file. bbrt does not, so what cannot be converted keeps its own."""
    if opsets_of(model.opset_import).get("", opset) < opset:
        with contextlib.suppress(
            RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError
        ):
            return onnx.version_converter.convert_version(model, opset)
    return model


def _as_declared(argument: Any, port: onnx.ValueInfoProto) -> Traced:
    tensor = port.type.tensor_type
    if not port.type.HasField("tensor_type"):
        return traced(argument)
    dtype, sizes, value = dtype_of(tensor.elem_type), declared_sizes(tensor), traced(argument)
    kinds = {value.dtype.kind, dtype.kind}
    converts = len(kinds) == 1 or kinds == {"i", "u"} or (value.weak and dtype.kind == "f")
    if not converts or (sizes is not None and len(sizes) != value.ndim):
        raise TraceError(f"input {port.name!r} is {dtype}{sizes}, but is given {value!r}")
    with blamed(port.name, [value]):
        for size, found in zip(sizes or (), value.value.shape):
            if isinstance(size, int):
                same_size(size, found, "a size that the model declares and the one given")
    return traced(value, dtype)


class Imported:
    """Call it with its inputs by position or by name. Assign to its `weights`, or give some by name to a call."""

    def __init__(self, source: Any) -> None:
        model = whole_model(source)
        self.__name__ = "".join(letter for letter in model.graph.name if letter.isalnum()) or "model"
        self.inputs = [port.name for port in required_inputs(model.graph)]
        self.outputs = [port.name for port in model.graph.output]
        arrays = {each.name: Source(model).array(each) for each in model.graph.initializer}
        optional = {port.name for port in model.graph.input} if model.ir_version >= 4 else ()
        floats = [name for name, array in arrays.items() if array.dtype.kind == "f" and array.ndim]
        self._weights = Weights({name: arrays.pop(name).copy() for name in floats})  # writable, for `-=`
        self._stored = {
            name: array for name, array in arrays.items() if name in optional or array.size > LARGEST_INLINE
        }
        self._model = _without_weights(model, {**self._weights, **self._stored})
        with building(Compilation()):
            self._graph = prepare(Source(self._model))
        validate(self._graph)
        self._function = functools.cache(lambda opset: function_of(_converted(self._model, opset)))

    @property
    def weights(self) -> Weights:
        """Its float initializers by name. Assigning a dict replaces those that it names."""
        return self._weights

    @weights.setter
    def weights(self, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise InputError(f"weights must be a dict of arrays by name; found a {type(given).__name__}")
        if given is self._weights:  # as after `|=`
            return
        weights = Weights(self._weights)  # whoever holds the old dict keeps the old weights
        weights.update(given)
        if trace := is_tracing():
            trace.cleanup.callback(setattr, self, "_weights", self._weights)
        self._weights = weights

    @also_outside_traces
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(self.inputs, arguments))
        fits = len(given) == len(arguments) and not given.keys() & keywords.keys()
        given = {**self._stored, **self._weights, **given, **keywords}
        self._weights.unused.clear()
        if not fits or given.keys() != {port.name for port in self._model.graph.input}:
            found = f"{len(arguments)} by position and {list(keywords)}"
            raise TraceError(f"the model's inputs are {self.inputs}, and it is given {found}")
        trace = current()
        operands = [_as_declared(given[port.name], port) for port in self._model.graph.input]
        with blamed(self.__name__, operands[: len(self.inputs)]):
            lowering = Lowering()
            results = lowering.lower(self._graph, [operand.value for operand in operands])
        by_name = {value.name: result for value, result in zip(self._graph.outputs, results)}
        function = onnx.FunctionProto()
        function.CopyFrom(self._function(trace.opsets[""]))
        for domain, version in opsets_of(function.opset_import).items():
            trace.need(domain, version)
        name = define(trace, self.__name__, function, operands)
        outputs = record_node(name, operands, [by_name[each] for each in self.outputs], domain=MODULE_DOMAIN)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def from_onnx(source: Any) -> Imported:
    """An ONNX model, from a path, bytes or a ModelProto, as a function that can be called inside a trace."""
    return Imported(source)
