"""`grad` and `vmap`. Each records its function as the body of a node, which bbrt/compiler/transforms rewrites."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.elements import FLOATS
from bbrt.compiler.ir.graph import Type, Value
from bbrt.tracing.bundles import leaves, map_leaves, rebuild
from bbrt.tracing.errors import TraceError
from bbrt.tracing.jitting import also_outside_traces
from bbrt.tracing.numpy.shapes import moveaxis
from bbrt.tracing.recording import inner_scope, record_node, traced

Function = Callable[..., Any]


def _like(function: Function) -> Callable[[Function], Function]:
    """Keeps the name and the parameters, which name a trace's ports."""
    return lambda wrapper: also_outside_traces(functools.update_wrapper(wrapper, function, updated=()))


def value_and_grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Gives `function`'s result, a float scalar, and its gradient with respect to the bundles at `argnums`.

    With `has_aux`, the function returns (scalar, anything), and that pair is the result.
    """

    @_like(function)
    def call(*given: Any, **keywords: Any) -> Any:
        arguments, numbers = list(given), [argnums] if isinstance(argnums, int) else list(argnums)
        positions = [number % len(given) for number in numbers if -len(given) <= number < len(given)]
        if len(set(positions)) != len(numbers):
            raise TraceError(f"argnums={argnums} does not choose among {len(given)} positional arguments")
        chosen = tuple(arguments[position] for position in positions)
        inputs = [traced(leaf) for leaf in leaves(chosen)]
        if wrong := [each for each in inputs if each.value.element not in FLOATS]:
            raise TraceError(f"only floats have gradients; found {wrong[0]!r}")
        with inner_scope() as body:
            parameters = [body.parameter(Value(each.value.type), each.weak) for each in inputs]
            for position, bundle in zip(positions, rebuild(chosen, parameters)):
                arguments[position] = bundle
            result = function(*arguments, **keywords)
            body.finish(leaves(result))
        scalar = (
            result[0] if has_aux and isinstance(result, tuple) and len(result) == 2 else None if has_aux else result
        )
        if isinstance(scalar, tuple | list | dict | None) or body.outputs[0].ndim or body.outputs[0].dtype.kind != "f":
            wanted = "(a float scalar, anything)" if has_aux else "a float scalar"
            raise TraceError(f"a gradient needs a function that returns {wanted}; found {result!r}")
        results = record_node("Grad", inputs, [each.value.type for each in body.outputs + inputs], {"body": body})
        gradients = rebuild(chosen, results[len(body.outputs) :])
        return rebuild(result, results), gradients[0] if isinstance(argnums, int) else gradients

    return call


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """The gradient alone, or with `has_aux` the gradient and the second of the function's results."""
    both = value_and_grad(function, argnums, has_aux)

    @_like(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        result, gradient = both(*arguments, **keywords)
        return (gradient, result[1]) if has_aux else gradient

    return call


def _axis_of_each(axes: Any, bundle: Any) -> list[int | None]:
    """`axes` is an axis or None for all of `bundle`, or a bundle of such choices for its parts."""
    if not isinstance(axes, tuple | list | dict):
        return [axes] * len(leaves(bundle))
    keys = (
        list(bundle) if isinstance(bundle, dict) else range(len(bundle)) if isinstance(bundle, tuple | list) else None
    )
    if keys is None or set(keys) != set(axes if isinstance(axes, dict) else range(len(axes))):
        raise TraceError(f"the axes {axes} do not match {map_leaves(np.ndim, bundle)}, the ranks of the values")
    return [axis for key in keys for axis in _axis_of_each(axes[key], bundle[key])]


def vmap(function: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """Applies `function` to each entry along `in_axes`, and stacks the results along `out_axes`.

    `in_axes` is one axis, or one for each positional argument or part of it. None, or a keyword, passes it whole.
    """

    @_like(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = leaves(arguments)
        axes = {index: axis for index, axis in enumerate(_axis_of_each(in_axes, arguments)) if axis is not None}
        inputs = [moveaxis(traced(given[index]), axis, 0) for index, axis in axes.items()]
        sizes = [each.value.shape[0] for each in inputs]
        if not sizes or any(dims.equal(size, sizes[0]) == 0 for size in sizes):
            raise TraceError(f"vmap needs mapped axes of one size; found the sizes {sizes}")
        with inner_scope() as body:
            for index, each in zip(axes, inputs):
                given[index] = body.parameter(Value(Type(each.value.element, each.value.shape[1:])))
            result = function(*rebuild(arguments, given), **keywords)
            body.finish(leaves(result))
        types = [Type(each.value.element, (sizes[0], *each.value.shape)) for each in body.outputs]
        stacks = record_node("Vmap", inputs, types, {"body": body})
        return rebuild(result, [moveaxis(each, 0, axis) for each, axis in zip(stacks, _axis_of_each(out_axes, result))])

    return call
