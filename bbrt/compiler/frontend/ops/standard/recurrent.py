"""RNN, GRU and LSTM: one product projects every step's input, and one kernel then runs the sequence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, same_shape, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.elements import INT64
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast, widened
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.packing import PANEL
from bbrt.compiler.primitives.products import matmul, swap_last_axes
from bbrt.compiler.primitives.views import concatenate, fill_of, full, move_axis, reshape, split, transpose
from bbrt.kernels.sequences.recurrent import ACTIVATIONS, GATES

DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# The activations that take an alpha or a beta, with the defaults of the operators of the same names.
ALPHAS = {"affine": 1.0, "leakyrelu": 0.01, "thresholdedrelu": 1.0, "scaledtanh": 1.0, "hardsigmoid": 0.2, "elu": 1.0}
BETAS = {"affine": 0.0, "scaledtanh": 1.0, "hardsigmoid": 0.5}


class Activation(NamedTuple):
    kind: int
    alpha: float = 0.0
    beta: float = 0.0


def _activations(
    cell: str,
    directions: int,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Activation]:
    """Three for each direction. Only the activations that take an alpha or beta use one up."""
    count = len(DEFAULT_ACTIVATIONS[cell])
    names = list(activations) or DEFAULT_ACTIVATIONS[cell] * directions
    valid = len(names) in (count * directions, 2 * count)  # RNN's default lists two, whatever the direction
    require(valid, "expected {0} activations, found {1}", count * directions, names)
    alphas, betas = iter(activation_alpha), iter(activation_beta)
    chosen = []
    for direction in range(directions):
        for given in names[direction * count : (direction + 1) * count]:
            name = given.lower()
            require(name in ACTIVATIONS, "there is no activation {0}", repr(given))
            alpha = next(alphas, ALPHAS[name]) if name in ALPHAS else 0.0
            beta = next(betas, BETAS[name]) if name in BETAS else 0.0
            chosen.append(Activation(ACTIVATIONS[name], alpha, beta))
        chosen += [Activation(ACTIVATIONS["sigmoid"])] * (3 - count)  # unused
    return chosen


def _padded_gates(x: Value, gates: int, size: Dim) -> Value:
    """[directions, gates * size, ...] as [directions, gates * panels, PANEL, ...], each gate padded with zeros."""
    directions, _, *rest = x.shape
    panels = dims.ceiling_divide(size, PANEL)
    padding = full((directions, gates, dims.maximum(panels * PANEL - size, 0), *rest), 0, x.element)
    padded = concatenate(reshape(x, (directions, gates, size, *rest)), padding, axis=2)
    return reshape(padded, (directions, gates * panels, PANEL, *rest))


def _recurrent(
    cell: str,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    states: Sequence[Value | None],
    peepholes: Value | None = None,
    *,
    variant: int = 0,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    clip: float = math.inf,
    output_sequence: int = 0,  # below opset 7, it allowed the first output to be left out
    **activations: Any,
) -> list[Value]:
    if direction == "foward":  # the default in GRU's first schema
        direction = "forward"
    require(direction in ("forward", "reverse", "bidirectional"), "there is no direction {0}", repr(direction))
    require(x.rank == r.rank == 3, "expected X and R of rank 3, found {0} and {1}", x, r)
    require(layout in (0, 1) and clip >= 0, "expected a layout of 0 or 1, and a clip that is not negative")
    gates, directions, element = GATES[cell], 1 + (direction == "bidirectional"), x.element
    size = same_size(r.shape[2], hidden_size or r.shape[2], "the last size of R and hidden_size")
    x, r = widened(move_axis(x, layout, 0)), widened(r)
    steps, batch, width = x.shape
    b = widened(b) if b else full((directions, 2 * gates * size), 0, x.element)
    states = [state and move_axis(state, layout, 0) for state in states]
    for name, value, shape in [
        ("W", w, (directions, gates * size, width)),
        ("R", r, (directions, gates * size, size)),
        ("B", b, (directions, 2 * gates * size)),
        ("P", peepholes, (directions, 3 * size)),
        ("sequence_lens", lengths, (batch,)),
        *(("an initial state", state, (directions, batch, size)) for state in states),
    ]:
        if value:
            same_shape(value.shape, shape, f"the shape of {name} and the one expected")
    input_bias, recurrent_bias = split(b, 1, [gates * size] * 2)
    columns = directions * gates * size
    projected = matmul(x, swap_last_axes(reshape(widened(w), (columns, width)))) + reshape(input_bias, (columns,))
    optional = dict(zip(("hidden", "cell"), states), peepholes=peepholes)
    state = Type(x.element, (directions, batch, size))
    y, *last = kernel(
        "recurrent.sequence",
        {"y": Type(x.element, (steps, batch, directions, size)), "hidden": state, "cell": state},
        x=reshape(projected, (steps, batch, directions, gates * size)),
        weights=swap_last_axes(_padded_gates(r, gates, size)),
        bias=_padded_gates(recurrent_bias, gates, size),
        **{
            name: widened(each) if each and fill_of(each) != 0 else constant(0, x.element)
            for name, each in optional.items()
        },
        lengths=cast(lengths, INT64) if lengths else constant(0, INT64),
        gates=gates,
        reverse=direction == "reverse",
        variant=variant,
        clip=clip,
        activations=_activations(cell, directions, **activations),
    )
    results = [transpose(y, (1, 0, 2, 3) if layout else (0, 2, 1, 3)), *(move_axis(each, 0, layout) for each in last)]
    return [cast(result, element) for result in results]


@operator
def RNN(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    return _recurrent("RNN", x, w, r, b, sequence_lens, [initial_h, None], **attributes)[:2]


@operator
def GRU(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    states = [initial_h, None]
    return _recurrent("GRU", x, w, r, b, sequence_lens, states, variant=linear_before_reset, **attributes)[:2]


@operator
def LSTM(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    return _recurrent("LSTM", x, w, r, b, sequence_lens, [initial_h, initial_c], p, variant=input_forget, **attributes)
