"""Running a Python function as a compiled model."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from bbrt._forks import no_fork
from bbrt.loading import compile
from bbrt.loading.model import Model
from bbrt.tracing.bundles import leaves, map_leaves, rebuild
from bbrt.tracing.dispatcher import Dispatcher
from bbrt.tracing.errors import TraceError
from bbrt.tracing.modules import declare, name_of
from bbrt.tracing.recording import is_tracing, traced, tracing
from bbrt.tracing.specs import Spec, spec_of
from bbrt.tracing.values import Traced
from bbrt.tracing.writing import write_model

MAX_SIGNATURES = 256  # the oldest model is dropped after this many

_jitted: WeakValueDictionary[int, Jitted] = WeakValueDictionary()


class Jitted(Dispatcher):
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(is_tracing)
        functools.update_wrapper(self, function, updated=())
        self.function, self.options = function, options
        self.closed_over: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        _jitted[id(self)] = self

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def model(self, /, *arguments: Any, **keywords: Any) -> Model:
        """Compiles the model for these arguments, to `explain`, `profile` or `save`."""
        return self._compile(arguments, keywords)[0]

    def prepare(self, signature: Any, arguments: Any, keywords: Any) -> tuple[Model, Any, int]:
        for part in signature:
            if type(part).__hash__ is None:
                raise TraceError(f"jit takes NumPy arrays, bundles and hashable values; found a {type(part).__name__}")
        entry = self._compile(arguments, keywords)
        with no_fork:
            self.compiled[signature] = entry
            if len(self.compiled) > MAX_SIGNATURES:
                del self.compiled[next(iter(self.compiled))]
        return entry

    def _compile(self, arguments: Any, keywords: Any) -> tuple[Model, Any, int]:
        inputs: list[tuple[str, Spec]] = []

        def port(leaf: Any) -> Any:
            if type(leaf) is not float and not isinstance(leaf, np.ndarray | np.generic):
                return traced(leaf) if isinstance(leaf, Traced) else leaf
            inputs.append((f"input{len(inputs)}", spec_of(leaf)))
            return declare(recording, *inputs[-1])

        with tracing() as recording:
            arguments, keywords = map_leaves(port, (arguments, keywords))
            result = self.function(*arguments, **keywords)
            recording.scope.finish(leaves(result))
            count = len(recording.scope.outputs)
            proto = write_model(recording, name_of(self.function), inputs, [f"output{index}" for index in range(count)])
        self.closed_over.update(recording.closed_over)
        return compile(proto, **self.options), rebuild(result, range(count)), count


def forget(array: np.ndarray) -> None:
    """Has each jitted function that took `array` as a constant traced again on its next call."""
    for reference in _jitted.valuerefs():
        if (jitted := reference()) is not None and jitted.closed_over.pop(id(array), None) is array:
            with no_fork:
                jitted.compiled.clear()


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Traces and compiles `function` on its first call with each signature. `options` are those of `bbrt.compile`.

    Arrays and Python floats are the model's inputs. Any other argument, such as an int, is part of the signature.
    """
    return functools.partial(jit, **options) if function is None else Jitted(function, options)


def also_outside_traces(function: Any) -> Any:
    """Outside a trace, each call of the decorated function is compiled and run on its own."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if is_tracing():
            return function(*arguments, **keywords)
        return jit(lambda: function(*arguments, **keywords))()

    return call


def asarray(data: Any, dtype: Any = None) -> Any:
    """`np.asarray`, but inside a trace it gives a traced value, which traced values can index."""
    return traced(data, dtype) if is_tracing() else np.asarray(data, dtype)
