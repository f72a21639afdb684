"""Host instructions, and the Python objects that a run refers to by handle.

A host function is named `family.function`, and is that public function of the module `bbrt.runtime.hosted.family`,
listed in its `__all__`. It takes arrays and objects, and returns a tuple with one result per output.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from bbrt.errors import ModelError, RunError
from bbrt.program import OBJECT, STRING, Program, dtype_of

Operands = list[tuple[int, np.ndarray]]  # element type, and a view of the arena that is valid during the call


def storage_dtype(element: int) -> np.dtype:
    return np.dtype(np.int64) if element in (OBJECT, STRING) else dtype_of(element)


def find_function(name: str) -> Callable[..., tuple[Any, ...]]:
    family, _, function = name.partition(".")
    if family.isidentifier():
        module = importlib.import_module(f"bbrt.runtime.hosted.{family}")
        if function in module.__all__:
            return getattr(module, function)  # type: ignore[no-any-return]
    raise ModelError(f"there is no host function {name!r}")


class Host:
    """The objects of one run. Equal strings share a handle, so kernels can move and compare them."""

    def __init__(self, program: Program) -> None:
        self._calls = program.host_calls
        self._strings = list(program.strings)
        self._string_handles = {text: handle for handle, text in enumerate(self._strings)}
        self._objects: list[Any] = []

    def _intern(self, text: str) -> int:
        handle = self._string_handles.setdefault(text, len(self._strings))
        if handle == len(self._strings):
            self._strings.append(text)
        return handle

    def handles(self, element: int, value: Any) -> np.ndarray:
        if element == OBJECT:
            self._objects.append(value)
            return np.array(len(self._objects) - 1, np.int64)
        strings = np.asarray(value, dtype=object)
        return np.array([self._intern(text) for text in strings.flat], np.int64).reshape(strings.shape)

    def open(self, element: int, array: np.ndarray) -> Any:
        if element == OBJECT:
            return self._objects[array.item()]
        if element == STRING:
            return np.array([self._strings[handle] for handle in array.ravel().tolist()], object).reshape(array.shape)
        return array.copy()

    def call(self, index: int, inputs: Operands, outputs: Operands) -> None:
        name, keywords = self._calls[index]
        results = find_function(name)(*(self.open(element, array) for element, array in inputs), **keywords)
        for (element, target), result in zip(outputs, results, strict=True):
            array = self.handles(element, result) if element in (OBJECT, STRING) else np.asarray(result)
            if array.shape != target.shape:
                raise RunError(f"expected a result of shape {list(target.shape)}, found {list(array.shape)}")
            target[...] = array
