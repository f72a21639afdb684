"""One step of an optimiser. Inputs are a rate, a count of steps, then the weights, gradients and each state."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, require_choice, same_shape
from bbrt.compiler.ir.elements import FLOAT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast, less, power, sqrt, where
from bbrt.compiler.primitives.views import reshape

DOMAIN = "ai.onnx.preview.training"


def _scalar(x: Value) -> Value:
    same_shape([x.size], [1], "the size of the rate or the count of steps, and 1,")
    return cast(reshape(x, ()), FLOAT64)


def _update_all(
    tensors: Sequence[Value], states: int, norm_coefficient: float, update: Callable[..., list[Value]]
) -> list[Value]:
    """`update` takes one weight, its regularised gradient and its states, and gives the new weight and states."""
    count, rest = divmod(len(tensors), 2 + states)
    require(count > 0 and not rest, "expected {0} tensors for each weight, found {1} in all", 2 + states, len(tensors))
    results = []
    for index in range(count):
        x, gradient, *state = tensors[index::count]
        results.append(update(x, norm_coefficient * x + gradient, *state))
    return [value for values in zip(*results) for value in values]


@operator(domain=DOMAIN)
def Adagrad(
    rate: Value, steps: Value, *tensors: Value, decay_factor: float, epsilon: float, norm_coefficient: float
) -> list[Value]:
    rate = _scalar(rate) / (1 + _scalar(steps) * decay_factor)

    def update(x: Value, gradient: Value, squares: Value) -> list[Value]:
        squares = squares + gradient * gradient
        return [x - cast(rate, x.element) * gradient / (sqrt(squares) + epsilon), squares]

    return _update_all(tensors, 1, norm_coefficient, update)


@operator(domain=DOMAIN)
def Adam(
    rate: Value,
    steps: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> list[Value]:
    rate, steps = _scalar(rate), _scalar(steps)
    rate = where(less(0, steps), rate * sqrt(1 - power(beta, steps)) / (1 - power(alpha, steps)), rate)

    def update(x: Value, gradient: Value, mean: Value, squares: Value) -> list[Value]:
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        x = x - cast(rate, x.element) * mean / (sqrt(squares) + epsilon)
        return [(1 - norm_coefficient_post) * x, mean, squares]

    return _update_all(tensors, 2, norm_coefficient, update)


@operator(domain=DOMAIN)
def Momentum(
    rate: Value, steps: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    require_choice("mode", mode, ("standard", "nesterov"))
    rate, is_later = _scalar(rate), less(0, _scalar(steps))

    def update(x: Value, gradient: Value, velocity: Value) -> list[Value]:
        velocity = alpha * velocity + where(is_later, beta * gradient, gradient)
        direction = gradient + alpha * velocity if mode == "nesterov" else velocity
        return [x - cast(rate, x.element) * direction, velocity]

    return _update_all(tensors, 1, norm_coefficient, update)
