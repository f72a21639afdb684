"""`trace`, which makes a model of a function, and `module`, which makes an ONNX function of one."""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from bbrt.compiler.frontend.ports import declared_sizes
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.graph import Type, Value
from bbrt.tracing.bundles import leaves, map_leaves, named_leaves, rebuild
from bbrt.tracing.errors import TraceError
from bbrt.tracing.recording import Trace, current, inner_scope, is_tracing, record_node, traced, tracing
from bbrt.tracing.specs import Element, Spec, spec_of
from bbrt.tracing.values import Traced
from bbrt.tracing.writing import MODULE_DOMAIN, define, write_function, write_model


def name_of(function: Any) -> str:
    return re.sub(r"\W", "", getattr(function, "__name__", "")) or type(function).__name__


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, Traced | np.ndarray | np.generic)


def bind_arguments(function: Callable[..., Any], arguments: Sequence[Any], keywords: Any) -> inspect.BoundArguments:
    try:
        return inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise TraceError(f"{name_of(function)}{inspect.signature(function)} cannot take these: {error}") from None


def replace_leaves(call: inspect.BoundArguments, replacement: Callable[[str, Any], Any]) -> None:
    """Replaces each leaf of each argument, in the order of the parameters, given the name of its port."""
    for name, bundle in call.arguments.items():
        prefix = "" if call.signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD else name
        call.arguments[name] = rebuild(bundle, [replacement(*leaf) for leaf in named_leaves(bundle, prefix)])


def output_names(result: Any) -> list[str]:
    has_names = isinstance(result, dict) or hasattr(result, "_fields")
    return [name for name, _ in named_leaves(result, "" if has_names else "output")]


def declare(trace: Trace, name: str, spec: Spec) -> Traced:
    """A new input of the model."""
    named = {label: value.value.shape[axis] for label, (value, axis) in trace.sizes.items()}
    shape = [
        size
        if isinstance(size, int)
        else named.setdefault(label := size or f"{name}.shape[{axis}]", dims.Symbol(label, input=name).size)
        for axis, size in enumerate(spec.shape)
    ]
    value = trace.scope.parameter(Value(Type(spec.element, shape), name), spec.weak)
    for axis, size in enumerate(spec.shape):
        if isinstance(size, str):
            trace.sizes.setdefault(size, (value, axis))
    return value


def trace(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> onnx.ModelProto:
    """Records `function` as an ONNX model. Each argument is a type, an example array, or a bundle of them.

    Anything else, such as a Python number, is passed as it is. Parameters name the inputs, and a returned dict the
    outputs.
    """
    call = bind_arguments(function, arguments, keywords)
    inputs: list[tuple[str, Spec]] = []

    def port(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Spec | Element) and not is_array(leaf):
            return leaf
        inputs.append((name, spec_of(leaf)))
        return declare(recording, *inputs[-1])

    with tracing() as recording:
        replace_leaves(call, port)
        result = function(*call.args, **call.kwargs)
        recording.scope.finish(leaves(result))
        return write_model(recording, name_of(function), inputs, output_names(result))


class Module:
    """A function that is recorded as an ONNX function. Outside a trace it is the plain Python function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if not is_tracing():
            return self.function(*arguments, **keywords)
        name, call = name_of(self.function), bind_arguments(self.function, arguments, keywords)
        operands: list[Traced] = []
        ports: list[str] = []

        def port(name: str, leaf: Any) -> Any:
            if not is_array(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype.hasobject):
                return leaf
            ports.append(name)
            operands.append(traced(leaf))
            return scope.parameter(operands[-1].value, operands[-1].weak)

        with inner_scope(name) as scope:
            replace_leaves(call, port)
            result = self.function(*call.args, **call.kwargs)
            returned = [pair for pair in zip(output_names(result), leaves(result)) if isinstance(pair[1], Traced)]
            scope.finish([leaf for _, leaf in returned])
        function, captured = write_function(scope, ports, [label for label, _ in returned])
        operands += captured
        if not scope.outputs and not scope.effect:
            return result
        name = define(current(), name, function, operands)
        values = [each.value for each in scope.outputs]
        outputs = record_node(name, operands, values, domain=MODULE_DOMAIN, effect=scope.effect)
        for outer, inner in zip(outputs, scope.outputs):
            outer.weak = inner.weak
        remaining = iter(outputs)
        return map_leaves(lambda leaf: next(remaining) if isinstance(leaf, Traced) else leaf, result)

    def to_onnx(self, arguments: Any, keywords: Any, types: Sequence[Any]) -> onnx.ModelProto:
        """The model that fills a slot. The leaves of the arguments are positions in `types`."""
        call = bind_arguments(self.function, arguments, keywords)
        tensors = [type.tensor_type for type in types]
        specs = [Spec(tensor.elem_type, tuple(declared_sizes(tensor) or ())) for tensor in tensors]

        def filling(inputs: list[Traced]) -> Any:
            positional, named = map_leaves(inputs.__getitem__, (call.args, call.kwargs))
            return self.function(*positional, **named)

        return trace(filling, specs)


def module(function: Callable[..., Any]) -> Module:
    """Makes `function` an ONNX function with named ports. Calls with the same body and types share one."""
    return Module(function)
