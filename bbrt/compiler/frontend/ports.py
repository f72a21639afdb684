"""A model's inputs and outputs. What a file declares about sizes is a hint: each open axis gets a symbol of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bbrt.compiler.frontend.decoders import cache_rules
from bbrt.compiler.frontend.reading import Source
from bbrt.compiler.ir.building import builder, options
from bbrt.compiler.ir.checks import same_size
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.elements import OBJECT
from bbrt.compiler.ir.graph import Graph, Type, Value
from bbrt.compiler.ir.interface import Interface
from bbrt.errors import ModelError
from bbrt.program import ANY_RANK, ELEMENT_NAMES, MAX_AXIS, MAX_RANK, Port, Program

if TYPE_CHECKING:
    import onnx

NAMED_SIZES = "bbrt.named_sizes"  # in a graph's metadata: its input axes of one name do have one size
FEW_OPTIONAL_INPUTS = 4
SMALL_OPTIONAL_BYTES = 4096


def declared_sizes(tensor: onnx.TypeProto.Tensor) -> list[int | str | None] | None:
    if not tensor.HasField("shape"):
        return None
    return [axis.dim_value if axis.dim_value > 0 else axis.dim_param or None for axis in tensor.shape.dim]


def container_of(proto: onnx.TypeProto) -> list[Any]:
    """A type as plain data: ["tensor", element, sizes or None], ["sequence", T], ["optional", T] or ["map", key, T]."""
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return [kind.removesuffix("_type"), container_of(getattr(proto, kind).elem_type)]
    if kind == "map_type" and 0 < proto.map_type.key_type < len(ELEMENT_NAMES):
        return ["map", proto.map_type.key_type, container_of(proto.map_type.value_type)]
    if kind != "tensor_type" or not 0 < proto.tensor_type.elem_type < len(ELEMENT_NAMES):
        raise ModelError(f"its type is missing or not supported: {kind} {proto.tensor_type.elem_type}")
    return ["tensor", proto.tensor_type.elem_type, declared_sizes(proto.tensor_type)]


def _given_sizes(name: str, declared: Sequence[Any] | None) -> Sequence[Any] | None:
    given = options().shapes.get(name)
    if given is None:
        return declared
    valid = isinstance(given, tuple | list) and all(
        size is None or isinstance(size, str) or (isinstance(size, int | np.integer) and size >= 0) for size in given
    )
    if not valid:
        raise ModelError(f"shapes[{name!r}] must be a tuple of sizes, names and None; found {given!r}")
    if declared is not None and len(declared) != len(given):
        raise ModelError(f"shapes[{name!r}] has {len(given)} axes, but the model declares {len(declared)}")
    return [int(size) if isinstance(size, np.integer) else size for size in given]


def open_axes(name: str, sizes: Sequence[Any]) -> list[Dim]:
    if len(sizes) > MAX_RANK or any(isinstance(size, int) and size > MAX_AXIS for size in sizes):
        raise ModelError(f"input {name!r} is over the limits of {MAX_RANK} axes and {MAX_AXIS} elements on an axis")
    counts = Counter(sizes)
    shape: list[Dim] = []
    for axis, size in enumerate(sizes):
        if not isinstance(size, int):
            named = size and any(letter.isalpha() for letter in size) and counts[size] == 1
            label = size if named else f"{name}.shape[{axis}]"
            label = label if label.isprintable() else repr(label)  # it appears in listings and messages
            size = Symbol(label, f"axis {axis} of input {name!r}", input=name).size
        shape.append(size)
    return shape


def _innermost(container: Any) -> Any:
    return _innermost(container[1]) if container[0] in ("sequence", "optional") else container


def _declare(port: onnx.ValueInfoProto, interface: Interface) -> Value:
    try:
        container = container_of(port.type)
    except ModelError as error:
        raise ModelError(f"input {port.name!r}: {error}") from None
    if (tensor := _innermost(container))[0] == "tensor":
        sizes = _given_sizes(port.name, tensor[2])
        if sizes is None and tensor is container:
            interface.unranked.append(Value(Type(container[1], ()), port.name))
            return interface.unranked[-1]
        if sizes is not None:
            shape = open_axes(port.name, sizes)
            if tensor is container:
                return Value(Type(container[1], shape), port.name)
            tensor[2] = [None] * len(shape)  # exporters declare the sizes of a sequence's first tensor for all of them
    return Value(Type(OBJECT, (), container), port.name)


def _declared_output(port: onnx.ValueInfoProto) -> Port:
    if port.type.WhichOneof("value") not in (None, "tensor_type"):
        return Port(port.name, OBJECT, (), 0, (), container=container_of(port.type))
    sizes, element = declared_sizes(port.type.tensor_type), port.type.tensor_type.elem_type
    shape = ANY_RANK if sizes is None else tuple(size or "?" for size in sizes)
    return Port(port.name, element if element in range(len(ELEMENT_NAMES)) else OBJECT, shape, 0, ())


def outline_of(checks: Program, source: Source, interface: Interface) -> Program:
    """A program with ports and no instructions, from one that only takes the inputs."""
    unranked = {value.name for value in interface.unranked}
    inputs = [port._replace(shape=ANY_RANK) if port.name in unranked else port for port in checks.inputs]
    outputs = {port.name: _declared_output(port) for port in source.proto.graph.output}
    return checks._replace(inputs=inputs, outputs=list(outputs.values()), code=checks.code[:0], sources=[], listing=[])


def _declarations(source: Source) -> dict[str, Any]:
    model, graph = source.proto, source.proto.graph
    properties: dict[str, Any] = {
        "producer_name": model.producer_name,
        "graph_name": graph.name,
        "domain": model.domain,
        "description": model.doc_string,
        "graph_description": graph.doc_string,
    }
    if model.HasField("model_version"):
        properties["version"] = model.model_version
    shapes = {
        port.name: declared_sizes(port.type.tensor_type)
        or declared_sizes(port.type.optional_type.elem_type.tensor_type)
        for port in [*graph.output, *graph.input]
    }
    declared = {"properties": properties, "shapes": shapes}
    if rules := cache_rules(source):
        declared["cache"] = rules._asdict()
    return declared


def _frozen_names(graph: Graph) -> Collection[str]:
    """Some exporters list every weight as an input. Those are compiled as constants, until a call feeds one."""
    optional = {value.name: value.constant.nbytes for value in graph.inputs if value.constant is not None}
    if len(optional) <= FEW_OPTIONAL_INPUTS and sum(optional.values()) <= SMALL_OPTIONAL_BYTES:
        return ()
    return dict.fromkeys(name for name in optional if name not in options().fed)


def declare_inputs(source: Source, graph: Graph) -> Interface:
    metadata = {entry.key: entry.value for entry in source.proto.metadata_props}
    interface = Interface([value.name for value in graph.outputs], metadata, _declarations(source))
    ports = {port.name: port for port in source.proto.graph.input}
    if unknown := [name for name in options().shapes if name not in ports]:
        raise ModelError(f"shapes names {unknown[0]!r}, but the inputs are {', '.join(map(repr, ports))}")
    interface.frozen = _frozen_names(graph)
    for value in graph.inputs:
        if value.constant is None:
            argument = _declare(ports[value.name], interface)
        elif value.name not in interface.frozen:
            argument = Value(value.type, value.name)
            interface.defaults[argument] = value.constant
        else:
            argument = value
        interface.arguments.append(argument)
        if argument is not value:
            interface.axes[argument] = argument.shape
    interface.inputs = sorted(interface.axes, key=lambda value: value in interface.defaults)
    builder().sources = ("the inputs",)
    named: dict[str, Dim] = {}
    trusted = any(entry.key == NAMED_SIZES for entry in source.proto.graph.metadata_props)
    for value, axes in interface.axes.items():  # unlike a file's names, the caller's do mean equal sizes
        declared = declared_sizes(ports[value.name].type.tensor_type) if trusted else None
        for label, size in [*zip(declared or (), axes), *zip(options().shapes.get(value.name) or (), axes)]:
            if isinstance(label, str):
                same_size(named.setdefault(label, size), size, "sizes of one name")
    return interface
