"""A run of calls that carries state from each to the next."""

import copy
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bbrt.errors import InputError
from bbrt.program import ANY_RANK, OBJECT, STRING, Port
from bbrt.runtime import arguments
from bbrt.runtime.executor import Executor, Growing
from bbrt.runtime.options import whole_number


class Stream:
    """Made by `Model.stream`. It serves one thread at a time."""

    def __init__(self, model: Executor, carry: Mapping[str, str], initial: Mapping[str, Any] | None) -> None:
        if not isinstance(carry, Mapping):
            raise InputError(f"carry must be a dict of input names by output name, found {type(carry).__name__}")
        program = model.program
        inputs, outputs = ({port.name: port for port in ports} for ports in (program.inputs, program.outputs))
        self._model, self._inputs, self._carry = model, inputs, dict(carry)
        self._sources: dict[str, Port] = {}  # each carried input's output
        self._axes: dict[str, int] = {}  # along which an input grows in place
        for name in arguments.check_output_names(program, carry):
            source, target = outputs[name], inputs.get(carry[name]) if isinstance(carry[name], str) else None
            if target is None:
                raise InputError(f"carry names the unknown input {carry[name]!r} (the model takes {list(inputs)})")
            if target.name in self._sources:
                raise InputError(f"carry gives input {target.name!r} twice")
            is_alike = (source.element, len(source.shape)) == (target.element, len(target.shape))
            if not is_alike and not program.is_outline:  # whose outputs' types are only what the file declares
                raise InputError(f"output {source!r} cannot be carried to input {target!r}")
            self._sources[target.name] = source
            if source.extends and program.inputs[source.extends[0]] is target:
                self._axes[target.name] = source.extends[1]
        self._returned = [name for name in outputs if name not in carry]
        self._initial = self._adopt({} if initial is None else initial)
        self.reset()

    @property
    def in_place(self) -> list[str]:
        """The carried inputs that are appended to, and not copied, by each call."""
        return list(self._axes)

    @property
    def state(self) -> dict[str, Any]:
        """A copy of the carried inputs. Those that start as zeros appear with the first call."""
        return self._adopt(
            {name: value.view() if type(value) is Growing else value for name, value in self._state.items()}
        )

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Goes back to the initial state, or to the one given."""
        state = self._initial if state is None else self._initial | self._adopt(state)
        self._state = {name: self._held(name, value) for name, value in state.items()}

    def truncate(self, length: int) -> None:
        """Cuts every cache back to its first `length` positions. It raises, and cuts none, unless all can be cut."""
        length = whole_number("length", length, 0)
        if rewritten := [name for name in self._sources if name not in self._axes]:
            raise InputError(f"{rewritten[0]!r} cannot be cut back, since calls do not just append to it; use reset")
        caches = {name: self._growing(name, value) for name, value in self._state.items()}
        held = min((cache.length for cache in caches.values()), default=0)
        if length > held:
            raise InputError(f"the stream holds {held} positions, and so cannot be cut back to {length}")
        switch = self._model.program.cache_rules.switch
        if switch and 0 < length <= switch < held:
            raise InputError(f"a cache of over {switch} positions is rotated for a long text, so it cannot be cut back")
        self._state = {name: cache.truncated(length) for name, cache in caches.items()}

    def run(
        self,
        feed: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """As `Model.run`, without the carried inputs and outputs. A call that fails leaves the state as it was."""
        if type(feed) is not dict and not isinstance(feed, Mapping):
            raise InputError(f"expected a dict of inputs by name, found {type(feed).__name__}")
        if not self._sources.keys().isdisjoint(feed):
            raise InputError(f"the stream carries input {min(self._sources.keys() & feed.keys())!r}; set it with reset")
        returned = self._returned if outputs is None else self._not_carried(outputs)
        if out is not None:
            self._not_carried(out := arguments.check_out_names(self._model.program, out))
        state = self._state if len(self._state) == len(self._sources) else self._completed(feed)
        wanted = None if outputs is None else [*returned, *self._carry]
        results = self._model.run({**feed, **state}, wanted, out, timeout)
        self._state = {target: results[source] for source, target in self._carry.items()}
        return {name: results[name] for name in returned}

    def _not_carried(self, outputs: Iterable[str]) -> list[str]:
        names = arguments.check_output_names(self._model.program, outputs)
        if carried := [name for name in names if name in self._carry]:
            raise InputError(f"the stream carries output {carried[0]!r}; read it from state")
        return names

    def _adopt(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Copies, checked against their inputs."""
        if not isinstance(state, Mapping):
            raise InputError(f"expected a dict of carried inputs by name, found {type(state).__name__}")
        if unknown := [name for name in state if name not in self._sources]:
            raise InputError(f"{unknown[0]!r} is not a carried input (those are {list(self._sources)})")
        return {name: self._copy(self._inputs[name], value) for name, value in state.items()}

    def _copy(self, port: Port, value: Any) -> Any:
        if port.element in (OBJECT, STRING):
            return copy.deepcopy(value)
        array = arguments.convert(port, value, None, sys.maxsize)
        if any(isinstance(size, int) and size != found for size, found in zip(port.shape, array.shape)):
            raise arguments.wrong_shape(port, array)
        return array.copy()

    def _held(self, name: str, value: Any) -> Any:
        return self._growing(name, value.copy()) if name in self._axes else value  # calls may write inside a cache

    def _growing(self, name: str, value: Any) -> Growing:
        return value if type(value) is Growing else Growing(value, self._axes[name], value.shape[self._axes[name]])

    def _completed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The state, with a first value for each input that was given none."""
        sizes: dict[int | str, int] = {}
        for name, value in feed.items():
            if name in self._inputs and self._inputs[name].element != OBJECT:
                sizes.update(zip(self._inputs[name].shape, arguments.as_array(self._inputs[name], value).shape))
        missing = [self._inputs[name] for name in self._sources if name not in self._state]
        return self._state | {port.name: self._held(port.name, self._first_value(port, sizes)) for port in missing}

    def _first_value(self, port: Port, sizes: dict[int | str, int]) -> np.ndarray:
        if port.default >= 0:
            return arguments.default_of(self._model.program, port)
        shape = []
        for own, following in zip(port.shape, self._sources[port.name].shape):
            if isinstance(own, int) or isinstance(following, int):
                shape.append(own if isinstance(own, int) else int(following))
            elif own in sizes or following in sizes:
                shape.append(sizes[own if own in sizes else following])
            elif own in following.split(" + ") and own != following:
                shape.append(0)
        if len(shape) < len(port.shape) or port.shape == ANY_RANK or port.element in (OBJECT, STRING):
            raise InputError(f"the first value of {port!r} cannot be worked out; give it in initial")
        return np.zeros(shape, port.dtype)
