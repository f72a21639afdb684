"""Gives every value a view of a buffer, and lays the graph out as one list of actions with jumps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from bbrt._kernels import find
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import Primitive
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.ir.guards import requirement
from bbrt.compiler.optimize.fuse import Chain
from bbrt.compiler.primitives import chains, epilogue_steps
from bbrt.compiler.primitives.caches import TOKEN_AXIS, written_cache
from bbrt.compiler.primitives.control import branched, looped
from bbrt.compiler.primitives.indexing import following_all_but
from bbrt.compiler.primitives.kernels import host_call, kernel_call
from bbrt.compiler.primitives.sizes import read_sizes
from bbrt.compiler.primitives.steps import step
from bbrt.compiler.primitives.views import broadcasted, concatenate, reshaped, sliced, transposed
from bbrt.compiler.schedule.actions import Extension, HostCall, Schedule, dense_view
from bbrt.compiler.schedule.buffers import Storage
from bbrt.compiler.schedule.jumps import place_branch, place_loop
from bbrt.compiler.schedule.key_value_cache import find_extensions, view_of_cache
from bbrt.compiler.schedule.placer import Constants, Placer, Rule, parts_of
from bbrt.kernels.arguments import arrange, input_layouts, overwritable_inputs
from bbrt.kernels.tensors.scatter import REDUCTIONS


def _transpose(placer: Placer, node: Node) -> None:
    placer.views[node.output] = placer.view(node.inputs[0]).transposed(node.attributes["permutation"])


def _slice(placer: Placer, node: Node) -> None:
    view, axis = placer.view(node.inputs[0]), node.attributes["axis"]
    count = node.output.shape[axis]
    placer.views[node.output] = view.sliced(axis, node.attributes["start"], count, node.attributes["step"])


def _broadcast(placer: Placer, node: Node) -> None:
    placer.views[node.output] = placer.view(node.inputs[0]).broadcast(node.output.shape)


def _reshape(placer: Placer, node: Node) -> None:
    x, shape = node.inputs[0], node.output.shape
    source = placer.view(x)
    view = source.reshaped(shape)
    if view is None:
        # Later readers of `x` get the copy. Those of a constant may be in another arm, where it was never made.
        dense = placer.destination(x, "dense") if x.constant is None else dense_view(x)
        view = placer.copy(source, dense).reshaped(shape)
    assert view is not None
    placer.views[node.output] = view


def _concatenate(placer: Placer, node: Node) -> None:
    for part, target in parts_of(node, placer.destination(node.output, "strided")):
        placer.copy(placer.view(part), target)


def _write_cache(placer: Placer, node: Node) -> None:
    past, room, places, new = map(placer.view, node.inputs)
    cache, length = placer.destination(node.output, "strided"), past.shape[TOKEN_AXIS]
    placer.copy(past, cache.sliced(TOKEN_AXIS, 0, length))
    placer.copy(room, cache.sliced(TOKEN_AXIS, length, room.shape[TOKEN_AXIS]))
    operands = {"table": cache, "indices": places, "updates": new}
    settings = {"follows": following_all_but(TOKEN_AXIS, 4), "reduction": REDUCTIONS["none"]}
    inputs, parameters = arrange(find("scatter.in_place").contract, operands | settings)
    placer.act("scatter.in_place", inputs, [cache], parameters)


def _call(placer: Placer, node: Node, name: str, inputs: Sequence[Value], parameters: Iterable[Dim], note: str) -> None:
    contract = find(name).contract
    layouts = input_layouts(contract, len(inputs))
    views = [placer.view(value, layout) for value, layout in zip(inputs, layouts)]
    outputs = [placer.destination(value, layout) for value, layout in zip(node.outputs, contract.output_layouts)]
    overwritable = overwritable_inputs(contract, len(inputs))
    placer.act(name, views, outputs, [dims.resolve(size) for size in parameters], note, overwritable)


def _call_kernel(placer: Placer, node: Node) -> None:
    attributes = node.attributes
    note = epilogue_steps.describe(attributes["epilogue"])
    _call(placer, node, attributes["name"], node.inputs, attributes["parameters"], note)


def _call_step(placer: Placer, node: Node) -> None:
    inputs, steps = Chain([node]).program()
    _call(placer, node, chains.KERNEL, inputs, chains.encode(steps, len(inputs)), chains.as_epilogue(steps).name)


def _call_host(placer: Placer, node: Node) -> None:
    inputs = [placer.view(value) for value in node.inputs]
    outputs = [placer.destination(value, "strided") for value in node.outputs]
    call = HostCall(node.attributes["name"], node.attributes["keywords"], not node.attributes["pure"])
    placer.act("host", inputs, outputs, [call], note=call.name)


def _require(placer: Placer, node: Node) -> None:
    placer.require(node.attributes["condition"], node.attributes["message"], node.attributes["details"])


def _read_sizes(placer: Placer, node: Node) -> None:
    placer.read_sizes(placer.view(node.inputs[0], "dense"), node.attributes["symbols"])


RULES: dict[Primitive, Rule] = {
    transposed: _transpose,
    sliced: _slice,
    broadcasted: _broadcast,
    reshaped: _reshape,
    concatenate: _concatenate,
    written_cache: _write_cache,
    kernel_call: _call_kernel,
    step: _call_step,
    host_call: _call_host,
    requirement: _require,
    read_sizes: _read_sizes,
    branched: place_branch,
    looped: place_loop,
}


def _output_storage(value: Value) -> Storage:
    is_known_at_once = all(symbol.input is not None for symbol in dims.symbols_of(*value.shape))
    return Storage.GIVEN if is_known_at_once else Storage.SCRATCH


def _schedule(graph: Graph, constants: Constants, extensions: Sequence[Extension] = ()) -> Schedule:
    inputs = [dense_view(value, Storage.GIVEN) for value in graph.inputs]
    outputs = [dense_view(value, _output_storage(value)) for value in graph.outputs]
    for each in extensions:
        inputs[each.input] = view_of_cache(graph.inputs[each.input], each)
        outputs[each.output] = view_of_cache(graph.outputs[each.output], each)
    placer = Placer(RULES, constants)
    placer.place_graph(graph, inputs, dict(enumerate(outputs)))
    return Schedule(placer.stretches, inputs, outputs, [value.container for value in graph.outputs], extensions, [])


def place(graph: Graph) -> Schedule:
    constants: Constants = {}
    schedules = [_schedule(graph, constants)]
    if extensions := find_extensions(graph):  # they get room to spare, unless that would cost plain runs a copy
        schedules.insert(0, _schedule(graph, constants, extensions))
    return min(schedules, key=lambda schedule: sum(len(stretch.actions) for stretch in schedule.stretches))
