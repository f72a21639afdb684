"""Moves element-wise work into the epilogue of the kernel before it.

A product takes an addend and an activation while its sums are still in registers, and many kernels can then run a
chain. A step moves in only if it comes later, in the order of `Stage`, than those that are there.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from bbrt._kernels import Contract, find
from bbrt.chain_functions import Function
from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.constants import scalar_of
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Node, Value
from bbrt.compiler.optimize.rewriting import either_order, with_scalar
from bbrt.compiler.primitives import chains, elementwise
from bbrt.compiler.primitives.elementwise import operands_of
from bbrt.compiler.primitives.epilogue_steps import EpilogueStep, Stage, activation_of
from bbrt.compiler.primitives.kernels import kernel_call
from bbrt.compiler.primitives.views import broadcasted, replaced, sliced, transposed
from bbrt.kernels.arguments import replace_parameter


def _contract_of(call: Node) -> Contract:
    return find(call.attributes["name"]).contract


def _takes(call: Node, stage: Stage) -> bool:
    contract, stages = _contract_of(call), [step.stage for step in call.attributes["epilogue"]]
    if stages and stages[-1] >= stage:
        return False
    if stage == Stage.ADDEND:
        return contract.takes_addend
    if stage == Stage.CHAIN:
        return contract.takes_epilogue
    if stage in (Stage.SCALE, Stage.SHIFT):  # the kernel applies these only as part of a curve
        return Stage.CURVE in stages
    return "activation" in contract.parameters


def producer_of(value: Value, result: Value, stage: Stage, reads: int = 1) -> Node | None:
    """The kernel call that makes `value`, if one more step of `stage`, with that many `reads`, can make it `result`."""
    call = made_by(value, kernel_call)
    if call and len(call.outputs) == 1 and value.uses == reads and value.type == result.type and _takes(call, stage):
        return call
    return None


def _followed_by(call: Node, step: EpilogueStep, inputs: Sequence[Value], parameters: Sequence[Dim]) -> Value:
    epilogue = (*call.attributes["epilogue"], step)
    return kernel_call(*inputs, **call.attributes | {"parameters": parameters, "epilogue": epilogue})[0]


def with_addend(call: Node, addend: Value) -> Value:
    inputs = replaced(call.inputs, _contract_of(call).inputs.index("addend"), addend)
    return _followed_by(call, EpilogueStep(Stage.ADDEND, "add"), inputs, call.attributes["parameters"])


def with_activation(call: Node, step: EpilogueStep) -> Value:
    activation = activation_of([*call.attributes["epilogue"], step])
    parameters = replace_parameter(_contract_of(call), call.attributes["parameters"], "activation", activation)
    return _followed_by(call, step, call.inputs, parameters)


def with_chain(call: Node, inputs: Sequence[Value], steps: Sequence[chains.Step]) -> Value:
    parameters = call.attributes["parameters"] + chains.encode(steps, len(inputs))
    return _followed_by(call, chains.as_epilogue(steps), [*call.inputs, *inputs], parameters)


def _lies_evenly(value: Value) -> bool:
    """Whether a kernel can take `value` as its addend with no copy. A chain takes any view."""
    node = value.node
    if node and node.op is sliced:
        return node.attributes["axis"] in (0, value.rank - 1) and node.attributes["step"] == 1
    return value.constant is None and not (node and node.op in (transposed, broadcasted))


def _step(stage: Stage, name: str, **settings: float) -> EpilogueStep:
    return EpilogueStep(stage, name, tuple(settings.items()))


def _activation_steps(result: Value) -> Iterator[tuple[Value, EpilogueStep]]:
    """Each way to see `result` as a value and one step of an activation."""
    if operands := operands_of(result, Function.HARD_SWISH):
        yield operands[0], _step(Stage.CURVE, "hard_swish", curve=Function.HARD_SWISH)
    x, slope = with_scalar(result, Function.LEAKY_RELU)
    if x:
        yield x, _step(Stage.CURVE, "leaky_relu", curve=Function.LEAKY_RELU, slope=slope)
    for x, other in either_order(result, Function.MULTIPLY):
        if (scale := scalar_of(other)) is not None:
            yield x, _step(Stage.SCALE, "scale", scale=scale)
    x, shift = with_scalar(result, Function.ADD)
    if x:
        yield x, _step(Stage.SHIFT, "shift", shift=shift)
    if operands := operands_of(result, Function.CLIP):
        low, high = scalar_of(operands[1]), scalar_of(operands[2])
        if low is not None and high is not None and low <= high:
            yield operands[0], _step(Stage.CLAMP, "clamp", low=low, high=high)
    x, low = with_scalar(result, Function.MAXIMUM)
    if x:
        yield x, _step(Stage.CLAMP, "clamp", low=low)


def move_into_registers(node: Node) -> Value | None:
    if node.op is not elementwise.step or node.output.element != FLOAT32:
        return None
    result = node.output
    for value, addend in either_order(result, Function.ADD):
        call = producer_of(value, result, Stage.ADDEND)
        if call and addend.shape == value.shape and _lies_evenly(addend):
            return with_addend(call, addend)
    for value, step in _activation_steps(result):
        call = producer_of(value, result, step.stage)
        if call and not any(math.isnan(number) for _, number in step.settings):
            return with_activation(call, step)
    return None
