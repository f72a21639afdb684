"""Moves an addition or an activation into the product before it, whose sums are still in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from bbrt.chain_functions import Function
from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.constants import scalar_of
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import FLOAT32
from bbrt.compiler.ir.graph import Node, Value
from bbrt.compiler.optimize.rewriting import either_order, with_scalar
from bbrt.compiler.primitives.elementwise import operands_of
from bbrt.compiler.primitives.kernels import Activation, as_words, kernel_call
from bbrt.compiler.primitives.steps import step
from bbrt.compiler.primitives.views import broadcasted, replaced, sliced, transposed

ADDEND = 3  # its place among the inputs of a kernel that follows finish.pxd
PLAIN = Activation()


def extended(node: Node, inputs: list[Value], parameters: tuple[Dim, ...], note: str, **attributes: Any) -> Value:
    note = f"{node.attributes.get('note', '')} {note}".strip()
    return kernel_call(*inputs, **node.attributes | attributes | {"parameters": parameters, "note": note})[0]


def _host_of(value: Value | None, result: Value) -> Node | None:
    """The kernel that makes `value`, if nothing else needs it and the last stage of its activation is still free."""
    node = made_by(value, kernel_call) if value and value.uses == 1 and value.type == result.type else None
    activation = node and node.attributes.get("activation")
    return node if activation and (activation.low, activation.high) == (PLAIN.low, PLAIN.high) else None


def _lies_evenly(value: Value) -> bool:
    """Whether a kernel can take `value` as its addend with no copy. An epilogue's chain takes any view."""
    node = value.node
    if node and node.op is sliced:
        return node.attributes["axis"] in (0, value.rank - 1) and node.attributes["step"] == 1
    return value.constant is None and not (node and node.op in (transposed, broadcasted))


def _added(result: Value) -> Value | None:
    for value, addend in either_order(result, Function.ADD):
        host = _host_of(value, result)
        if not host or not host.attributes["adds"] or host.attributes["activation"].curve or host.inputs[ADDEND].rank:
            continue
        if addend.shape == value.shape and _lies_evenly(addend):
            return extended(host, list(replaced(host.inputs, ADDEND, addend)), host.attributes["parameters"], "add")
    return None


def _stages(result: Value) -> Iterator[tuple[Value | None, str, dict[str, Any]]]:
    """Each way to see `result` as a stage of an activation: (its operand, the stage's name, the fields it sets)."""
    if operands := operands_of(result, Function.HARD_SWISH):
        yield operands[0], "hard_swish", {"curve": Function.HARD_SWISH}
    x, slope = with_scalar(result, Function.LEAKY_RELU)
    yield x, "leaky_relu", {"curve": Function.LEAKY_RELU, "slope": slope}
    for x, other in either_order(result, Function.MULTIPLY):
        yield x, "scale", {"scale": scalar_of(other)}
    x, shift = with_scalar(result, Function.ADD)
    yield x, "shift", {"shift": shift}
    if operands := operands_of(result, Function.CLIP):
        yield operands[0], "clamp", {"low": scalar_of(operands[1]), "high": scalar_of(operands[2])}
    x, low = with_scalar(result, Function.MAXIMUM)
    yield x, "clamp", {"low": low}


def _comes_next(stage: str, activation: Activation) -> bool:
    if stage == "scale":
        return bool(activation.curve) and activation.scale == 1 and activation.shift == 0
    if stage == "shift":
        return bool(activation.curve) and activation.shift == 0
    return stage == "clamp" or not activation.curve


def _activated(result: Value) -> Value | None:
    for x, stage, fields in _stages(result):
        host = _host_of(x, result)
        if host and all(number is not None and not math.isnan(number) for number in fields.values()):
            activation = host.attributes["activation"]._replace(**fields)
            if _comes_next(stage, host.attributes["activation"]) and activation.low <= activation.high:
                parameters = as_words(activation) + host.attributes["parameters"][len(activation) :]
                return extended(host, host.inputs, parameters, stage, activation=activation)
    return None


def move_into_registers(node: Node) -> Value | None:
    if node.op is not step or node.output.element != FLOAT32:
        return None
    return _added(node.output) or _activated(node.output)
