"""Normalisation and softmax as exporters spell them out, and the scales, biases and powers around reductions."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from bbrt.chain_functions import Function
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import made_by
from bbrt.compiler.ir.constants import constant, scalar_of
from bbrt.compiler.ir.elements import FLOAT32, FLOAT64, FLOATS
from bbrt.compiler.ir.graph import Node, Shape, Value
from bbrt.compiler.optimize.rewriting import either_order, rule, with_scalar
from bbrt.compiler.primitives.elementwise import mapped, multiply, operands_of
from bbrt.compiler.primitives.normalization import (
    first_row_axis,
    normalize,
    normalize_groups,
    normalize_rows,
    outer_axes,
)
from bbrt.compiler.primitives.reductions import log_softmax, reduce, reduced_shape, softmax
from bbrt.compiler.primitives.views import broadcasted, reshape, reshaped
from bbrt.reduction_kinds import Reduction

MAX_DEPTH = 16
_REDUCTIONS = {Reduction.SUM: "sum", Reduction.MEAN: "mean", Reduction.MAXIMUM: "peak"}


class Statistic(NamedTuple):
    """What a value says about `x` over `axes`. The value may have been reshaped, or broadcast from `shape`."""

    name: str
    x: Value
    axes: tuple[int, ...]
    centred: bool = False  # of a variance, and what is made from one
    epsilon: float = 0

    @property
    def shape(self) -> Shape:
        return reduced_shape(self.x.shape, self.axes)

    def is_unbroadcast(self, value: Value) -> bool:
        return value.size == dims.product(self.shape)

    def lines_up(self, value: Value) -> bool:
        """Whether each element of `value` meets the part of `x` that it came from."""
        if self.is_unbroadcast(value):
            return value.shape == self.shape
        return value.rank == self.x.rank and all(size in (1, own) for size, own in zip(value.shape, self.x.shape))


def _squared(value: Value) -> Value | None:
    factors = operands_of(value, Function.MULTIPLY)
    return factors[0] if factors and factors[0] is factors[1] else None


def _less(value: Value, name: str, axes: tuple[int, ...], depth: int = MAX_DEPTH) -> Value | None:
    """x, if `value` is x less its own mean or peak over these axes."""
    operands = operands_of(value, Function.SUBTRACT)
    found = operands and _aligned(operands[1], name, depth)
    return operands[0] if operands and found and (found.x, found.axes) == (operands[0], axes) else None


def _as_variance(found: Statistic, depth: int) -> Statistic | None:
    if found.name == "mean" and (offsets := _squared(found.x)):
        x = _less(offsets, "mean", found.axes, depth)
        return Statistic("variance", x or offsets, found.axes, centred=x is not None)
    return found if found.name == "variance" else None


def _derived(value: Value, depth: int) -> Statistic | None:
    """The statistic that an element-wise function makes of others."""
    number: Any
    operand, number = with_scalar(value, Function.MULTIPLY)
    if operand and (found := _statistic(operand, depth)):
        count = dims.product(found.x.shape[axis] for axis in found.axes)
        averages = found.name == "sum" and isinstance(count, int) and math.isclose(count * number, 1, rel_tol=1e-6)
        return found._replace(name="mean") if averages else None
    operand, number = with_scalar(value, Function.ADD)
    if operand and (found := _statistic(operand, depth)):
        found = _as_variance(found, depth)
        return found._replace(epsilon=found.epsilon + number) if found and number >= 0 else None
    operand, number = with_scalar(value, Function.MAXIMUM)
    if operand and (found := _statistic(operand, depth)):
        return found if number == -math.inf or (number == 0 and found.name == "variance") else None
    if (operands := operands_of(value, Function.SQRT)) and (found := _statistic(operands[0], depth)):
        found = _as_variance(found, depth)
        return found and found._replace(name="deviation")
    if (operands := operands_of(value, Function.LOG)) and (found := _statistic(operands[0], depth)):
        return found._replace(name="log of sum") if found.name == "sum" else None
    if (operands := operands_of(value, Function.DIVIDE)) and scalar_of(operands[0]) == 1:
        found = _statistic(operands[1], depth) if operands[1].shape == value.shape else None
        return found._replace(name="inverse deviation") if found and found.name == "deviation" else None
    if (operand := _squared(value)) and (found := _statistic(operand, depth)):
        return found._replace(name="squared mean") if found.name == "mean" else None
    if (operands := operands_of(value, Function.SUBTRACT)) and operands[0].shape == operands[1].shape:
        found = _statistic(operands[1], depth)
        squares = _statistic(operands[0], depth) if found and found.name == "squared mean" else None
        if found and squares and (squares.name, _squared(squares.x), squares.axes) == ("mean", found.x, found.axes):
            return found._replace(name="variance", centred=True)
    return None


def _statistic(value: Value, depth: int) -> Statistic | None:
    node = value.node
    if node is None or not depth or value.element not in FLOATS:
        return None
    if node.op is reduce and node.attributes["kind"] in _REDUCTIONS:
        return Statistic(_REDUCTIONS[node.attributes["kind"]], node.inputs[0], node.attributes["axes"])
    if node.op in (reshaped, broadcasted) and (found := _statistic(node.inputs[0], depth - 1)):
        allowed = found.is_unbroadcast if node.op is reshaped else found.lines_up
        return found if allowed(node.inputs[0]) else None
    return _derived(value, depth - 1) if node.op is mapped else None


def _aligned(value: Value, name: str, depth: int = MAX_DEPTH) -> Statistic | None:
    found = _statistic(value, depth)
    return found if found and found.name == name and found.lines_up(value) else None


def _weighted(value: Value) -> list[tuple[Value, list[Value]]]:
    """The ways to read `value` as something times other factors."""
    return [(value, []), *((core, [weight]) for core, weight in either_order(value, Function.MULTIPLY))]


def _normalized(found: Statistic, weights: list[Value]) -> Value:
    y = normalize(found.x, axes=found.axes, epsilon=found.epsilon, centred=found.centred)
    return functools.reduce(multiply, weights, y)


@rule(mapped)
def spelled_normalization(node: Node) -> Value | None:
    """(x - mean) / deviation, or times its inverse, where a scale may already have joined either side."""
    forms: list[tuple[Value, Value, str, list[Value]]]
    if node.attributes["function"] == Function.DIVIDE:
        forms = [(node.inputs[0], node.inputs[1], "deviation", [])]
    else:
        pairs = either_order(node.output, Function.MULTIPLY)
        forms = [(a, core, "inverse deviation", weights) for a, b in pairs for core, weights in _weighted(b)]
    for numerator, spread, name, weights in forms:
        if found := _aligned(spread, name):
            for offsets, more in _weighted(numerator):
                if (_less(offsets, "mean", found.axes) if found.centred else offsets) is found.x:
                    return _normalized(found, weights + more)
    return None


@rule(mapped)
def distributed_normalization(node: Node) -> Value | None:
    """x * k + (bias - mean * k), as TensorFlow writes it."""
    for scaled, shift in either_order(node.output, Function.ADD):
        terms = operands_of(shift, Function.SUBTRACT)
        for mean, factor in either_order(terms[1], Function.MULTIPLY) if terms else ():
            centre = _aligned(mean, "mean")
            if not terms or not centre or (centre.x, factor) not in either_order(scaled, Function.MULTIPLY):
                continue
            for core, weights in _weighted(factor):
                found = _aligned(core, "inverse deviation")
                if found and found.centred and (found.x, found.axes) == (centre.x, centre.axes):
                    return _normalized(found, weights) + terms[0]
    return None


@rule(mapped)
def spelled_softmax(node: Node) -> Value | None:
    """Only with the peak subtracted: without that, the spelled-out form overflows where softmax does not."""
    logarithmic = node.attributes["function"] == Function.SUBTRACT
    if not logarithmic and node.attributes["function"] != Function.DIVIDE:
        return None
    total = _aligned(node.inputs[1], "log of sum" if logarithmic else "sum")
    shifted = total and operands_of(total.x, Function.EXP)
    if (
        not total
        or not shifted
        or len(total.axes) != 1
        or node.inputs[0] is not (shifted[0] if logarithmic else total.x)
    ):
        return None
    x = _less(shifted[0], "peak", total.axes)
    return x and (log_softmax if logarithmic else softmax)(x, axis=total.axes[0])


@rule(normalize)
def flattened_groups(node: Node) -> Value | None:
    """PyTorch writes group normalisation over [batch, groups, the rest], which would copy channels-last data."""
    view = made_by(node.inputs[0], reshaped)
    if view is None or node.attributes["axes"] != (2,) or node.output.rank != 3 or view.inputs[0].rank < 3:
        return None
    x, (batch, groups, _) = view.inputs[0], node.output.shape
    if x.shape[0] != batch or not isinstance(groups, int) or not groups or x.shape[1] % groups != 0:
        return None
    y = normalize_groups(x, groups, node.attributes["epsilon"], node.attributes.get("centred", True))
    return reshape(y, node.output.shape)


def _as_rows(value: Value) -> tuple[list[Value], dict[str, Any]] | None:
    """The operands and attributes with which `normalize_rows` makes a value that nothing else needs."""
    if value.uses != 1 or value.element not in (FLOAT32, FLOAT64):
        return None
    if node := made_by(value, normalize_rows):
        return list(node.inputs), node.attributes
    if (node := made_by(value, normalize)) and not outer_axes(value.shape, node.attributes["axes"]):
        none, axis = constant(0, value.element), first_row_axis(value.shape, node.attributes["axes"])
        centred = node.attributes.get("centred", True)
        return [node.inputs[0], none, none], {"axis": axis, "epsilon": node.attributes["epsilon"], "centred": centred}
    return None


@rule(mapped, after_layouts=True)
def scale_and_bias(node: Node) -> Value | None:
    """Hands the row kernel a scale or a bias that runs along its rows. Any other becomes its epilogue."""
    for place, function in ((1, Function.MULTIPLY), (2, Function.ADD)):
        for y, operand in either_order(node.output, function):
            if operand.rank and (rows := _as_rows(y)):
                inputs, attributes = rows
                along_rows = reduced_shape(y.shape, range(attributes["axis"]))
                if operand.shape == along_rows and not any(each.rank for each in inputs[place:]):
                    inputs[place] = operand
                    return normalize_rows(*inputs, **attributes)
    return None


@rule(reduce, after_layouts=True)
def sum_of_powers(node: Node) -> Value | None:
    """Squares or magnitudes that are only summed need never be written out."""
    terms, axes = node.inputs[0], node.attributes["axes"]
    if node.attributes["kind"] != Reduction.SUM or terms.uses != 1 or terms.element not in (FLOAT32, FLOAT64):
        return None
    if x := _squared(terms):
        return reduce(x, kind=Reduction.SUM_OF_SQUARES, axes=axes)
    operands = operands_of(terms, Function.ABSOLUTE)
    return reduce(operands[0], kind=Reduction.SUM_OF_MAGNITUDES, axes=axes) if operands else None
