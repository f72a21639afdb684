"""The compiler: from an ONNX model to a flat op list. docs/architecture.md describes the passes."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from bbrt.compiler.frontend.importing import import_model
from bbrt.compiler.frontend.lower import Lowering, own_faults
from bbrt.compiler.frontend.passes.captures import lift_captures
from bbrt.compiler.frontend.passes.expand import expand
from bbrt.compiler.frontend.passes.gradients import attach_gradient_bodies
from bbrt.compiler.frontend.passes.inline import inline_functions
from bbrt.compiler.frontend.passes.invariants import capture_invariants
from bbrt.compiler.frontend.passes.validate import validate
from bbrt.compiler.frontend.ports import declare_inputs, outline_of
from bbrt.compiler.frontend.reading import Source, read_model
from bbrt.compiler.ir.building import Compilation, building, options
from bbrt.compiler.ir.graph import UNKNOWN, Graph, Node, Value
from bbrt.compiler.ir.guards import Undecided
from bbrt.compiler.ir.interface import Interface, public_shape
from bbrt.compiler.ir.options import Options
from bbrt.compiler.optimize.early_slices import move_slices_up
from bbrt.compiler.optimize.fuse import fuse
from bbrt.compiler.optimize.implement import implement
from bbrt.compiler.optimize.int8_products import quantize_products
from bbrt.compiler.optimize.kept_bytes import keep_bytes
from bbrt.compiler.optimize.layouts import choose_layouts
from bbrt.compiler.optimize.prune import prune
from bbrt.compiler.optimize.recognise import fold_weights, recognise
from bbrt.compiler.optimize.skipped_padding import skip_unread_padding
from bbrt.compiler.optimize.stored_weights import evaluate_lazy_values
from bbrt.compiler.optimize.tied_weights import tie_weights
from bbrt.compiler.optimize.unroll import unroll_loops
from bbrt.compiler.optimize.zeroed_padding import zero_padded_outputs
from bbrt.compiler.schedule.emit import emit
from bbrt.compiler.schedule.memory import plan_memory
from bbrt.compiler.schedule.place import place
from bbrt.errors import ModelError
from bbrt.program import Program

__all__ = ["Compilation", "Options", "compile_program", "compile_source", "infer_shapes"]

OPTIMIZING_PASSES = (
    prune,
    unroll_loops,
    recognise,
    evaluate_lazy_values,
    choose_layouts,
    prune,
    move_slices_up,
    fold_weights,
    prune,
    zero_padded_outputs,
    skip_unread_padding,
    tie_weights,
    keep_bytes,
    quantize_products,
    implement,
    prune,
    fuse,
    prune,
)
PLAIN_PASSES = (evaluate_lazy_values, zero_padded_outputs, quantize_products, implement)


def prepare(source: Source) -> Graph:
    """The model's graph, with every operator in the one form that lowering takes."""
    graph, importer = import_model(source)
    inline_functions(graph, importer)
    expand(graph)
    lift_captures(graph)
    capture_invariants(graph)
    attach_gradient_bodies(graph)
    return graph


def program_of(nodes: list[Node], outputs: list[Value], interface: Interface) -> Program:
    """Every stage after lowering."""
    graph = Graph(interface.inputs, nodes, outputs)
    for run_pass in OPTIMIZING_PASSES if options().optimize else PLAIN_PASSES:
        run_pass(graph)
    schedule = place(graph)
    plan_memory(schedule)
    return emit(schedule, interface)


def compile_source(source: Source, compilation: Compilation) -> Program:
    """The whole model's program, or only an outline if it cannot be compiled before a run shows some rank or size."""
    with building(compilation):
        model = prepare(source)
        validate(model)
    for guesses_arms in (False, True):
        with building(compilation) as main:
            interface, lowering = declare_inputs(source, model), Lowering(guesses_arms=guesses_arms)
            try:
                if not interface.unranked:
                    outputs = lowering.lower(model, interface.arguments)
                    return program_of(main.nodes, outputs, interface)
            except ModelError as error:
                if not isinstance(error, Undecided) and not compilation.has_guessed:
                    raise
        compilation = Compilation(compilation.options)
        if not lowering.forks:
            break
    with building(compilation) as main:
        interface = declare_inputs(source, model)
        return outline_of(program_of(main.nodes, [], interface), source, interface)


def compile_program(model: Any, given: Options) -> Program:
    source = read_model(model)
    with own_faults("compiling"):
        return compile_source(source, Compilation(given))


class TensorType(NamedTuple):
    """A value's type, with sizes as ints or formulas. Both fields are None where it cannot be known."""

    dtype: np.dtype | None
    shape: tuple[int | str, ...] | None


def infer_shapes(model: Any, shapes: Any = None) -> dict[str, TensorType]:
    """The type of every value in a model's main graph. An invalid model raises `ModelError`."""
    source = read_model(model)
    with building(Compilation(Options(shapes or {}))):
        graph = prepare(source)
        interface = declare_inputs(source, graph)
        lowering = Lowering(tolerant=True)
        with suppress(Undecided):  # the values after a fork with too many paths stay unknown
            lowering.lower(graph, [Value() if each in interface.unranked else each for each in interface.arguments])
    named = [*graph.inputs, *(value for node in graph.nodes for value in [*node.reads, *node.outputs]), *graph.outputs]
    types = {value.name: lowering.values.get(value, value) for value in named if value.name}
    return {
        name: TensorType(None, None) if value.element == UNKNOWN else TensorType(value.dtype, public_shape(value.shape))
        for name, value in types.items()
    }
