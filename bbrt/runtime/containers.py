"""Sequences, maps and optionals during a run, and how they come from the caller and go back.

Their types are plain data: ["tensor", element, sizes], ["sequence", T], ["optional", T] and ["map", key, T]. Sizes are
None where the rank is not known, and a size is None where it is open. An empty sequence holds ["nothing", element].
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from bbrt.errors import InputError
from bbrt.program import Port, describe_container


class Items:
    """A sequence that never changes. Those made from it share its list, so that work at the end takes constant time."""

    __slots__ = ("start", "stop", "store")

    def __init__(self, store: list[Any], start: int = 0, stop: int | None = None) -> None:
        stop = len(store) if stop is None else stop
        if 2 * (stop - start) < len(store):  # let go of what was erased
            store, start, stop = store[start:stop], 0, stop - start
        self.store, self.start, self.stop = store, start, stop

    def __len__(self) -> int:
        return self.stop - self.start

    def __iter__(self) -> Iterator[Any]:
        return iter(self.store[self.start : self.stop])

    def __getitem__(self, position: int) -> Any:
        return self.store[self.start + position]

    def inserted(self, position: int, item: Any) -> Items:
        at = self.start + position
        if at == self.stop == len(self.store):
            self.store.append(item)
            return Items(self.store, self.start)
        return Items([*self.store[self.start : at], item, *self.store[at : self.stop]])

    def erased(self, position: int) -> Items:
        at = self.start + position
        if at == self.start:
            return Items(self.store, at + 1, self.stop)
        if at == self.stop - 1:
            return Items(self.store, self.start, at)
        return Items(self.store[self.start : at] + self.store[at + 1 : self.stop])


def admit(name: str, container: Any, value: Any, as_tensor: Callable[[Port, Any], np.ndarray]) -> Any:
    """Checks and converts what a caller gives for an input. `as_tensor` does that for element types."""

    def expect(condition: bool, found: str = type(value).__name__) -> None:
        if not condition:
            raise InputError(f"expected input {name!r}: {describe_container(container)}, found {found}")

    def scalars(element: int, items: Any, what: str) -> list[Any]:
        array = as_tensor(Port(f"{name}.{what}()", element, ("?",), 0, ()), list(items))
        expect(array.ndim == 1, f"{what} that are not single elements")
        return array.tolist()

    kind, *parts = container
    if kind == "optional":
        return None if value is None else admit(name, parts[0], value, as_tensor)
    if kind == "sequence":
        if isinstance(value, Items):  # from another piece of the same run
            return value
        expect(isinstance(value, list | tuple))
        return Items([admit(f"{name}[{index}]", parts[0], item, as_tensor) for index, item in enumerate(value)])
    if kind == "map":
        expect(isinstance(value, Mapping))
        keys = scalars(parts[0], value, "keys")
        if parts[1][0] == "tensor":  # ONNX's maps hold single elements, whatever shape a converter declares
            return dict(zip(keys, scalars(parts[1][1], value.values(), "values")))
        return {key: admit(f"{name}[{key!r}]", parts[1], item, as_tensor) for key, item in zip(keys, value.values())}
    array = as_tensor(Port(name, parts[0], ("...",) if parts[1] is None else ("?",) * len(parts[1]), 0, ()), value)
    expect(parts[1] is None or array.ndim == len(parts[1]), f"shape {list(array.shape)}")
    return array


def release(value: Any) -> Any:
    """A result that shares nothing with the inputs, the model or another result."""
    if isinstance(value, Items):
        return [release(item) for item in value]
    if isinstance(value, dict):
        is_flat = isinstance(next(iter(value.values()), 0), int | float | str)
        return value.copy() if is_flat else {key: release(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value
