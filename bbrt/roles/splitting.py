"""Cuts an existing model in two."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from bbrt.compiler import infer_shapes
from bbrt.compiler.frontend.editing import required_inputs, whole_model
from bbrt.compiler.frontend.messages import nodes_in
from bbrt.compiler.ir.elements import element_of
from bbrt.errors import ModelError
from bbrt.roles.graphs import needed, piece, producers, reads

# Computed on both sides, these could give two answers.
IMPURE = {"Bernoulli", "Dropout", "Multinomial", "Slot"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}


def _varying(graph: onnx.GraphProto) -> set[str]:
    """The values that are more than a function of the weights. The nodes may be in any order."""
    waiting = [port.name for port in required_inputs(graph)]
    users: dict[str, list[str]] = {}
    for node in graph.node:
        for name in reads(node):
            users.setdefault(name, []).extend(node.output)
        if any(each.op_type in IMPURE for each in nodes_in([node])):
            waiting += node.output
    found = set()
    while waiting:
        found.add(name := waiting.pop())
        waiting += users.pop(name, ())
    return found


def _port_maker(model: onnx.ModelProto) -> Callable[[str], onnx.ValueInfoProto]:
    inputs, types = {port.name: port for port in model.graph.input}, infer_shapes(model)
    inferred_by_onnx = functools.cache(lambda: onnx.shape_inference.infer_shapes(model).graph)

    def port(name: str) -> onnx.ValueInfoProto:
        if name in inputs:
            return inputs[name]
        dtype, shape = types[name]
        if dtype is not None and not dtype.hasobject:
            return onnx.helper.make_tensor_value_info(name, element_of(dtype), shape)
        for each in (*inferred_by_onnx().value_info, *model.graph.output):  # strings, sequences, unknown ranks
            if each.name == name:
                return each
        raise ModelError(f"{name!r} has to cross the cut, but its type cannot be inferred; declare it in value_info")

    return port


def split(source: Any, at: str | Sequence[str]) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The part of a model that computes the tensors `at`, and the rest, each with only its own weights.

    The outputs of the first are the inputs of the second: `at`, and then whatever else the second needs.
    """
    model = whole_model(source)
    graph, cut = model.graph, list(dict.fromkeys([at] if isinstance(at, str) else at))
    nodes, made_by, inputs = graph.node, producers(graph.node), required_inputs(graph)
    known = [*(port.name for port in inputs), *made_by]
    if not cut:
        raise ModelError("split needs the name of at least one tensor to cut at")
    for name in cut:
        if name not in known:
            close = difflib.get_close_matches(str(name), known)
            raise ModelError(f"the main graph computes no tensor {name!r}" + (f"; it has {close}" if close else ""))
    front = needed(nodes, made_by, cut)
    # What the front computes from weights alone is computed again, which is cheaper than sending it with every call.
    offered = _varying(graph).difference(name for name, position in made_by.items() if position not in front)
    offered.update(cut)
    results = [port.name for port in graph.output]
    back = sorted(needed(nodes, {name: position for name, position in made_by.items() if name not in offered}, results))
    wanted = [*cut, *(name for position in back for name in reads(nodes[position])), *results]
    crossing = list(map(_port_maker(model), dict.fromkeys(name for name in wanted if name in offered)))
    return (
        piece(model, [nodes[position] for position in sorted(front)], inputs, crossing),
        piece(model, [nodes[position] for position in back], crossing, graph.output),
    )
