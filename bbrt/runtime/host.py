"""Host instructions, and the Python objects that a run refers to by handle.

A host function is named `family.function`, and is that public function of the module `bbrt.runtime.hosted.family`,
listed in its `__all__`. It takes arrays and objects, and returns a tuple with one result per output. A class in its
place is built once per model from the instruction's keywords, and its instance is called.
"""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from bbrt.errors import ModelError, RunError
from bbrt.program import OBJECT, STRING, Program
from bbrt.runtime.bools import with_plain_bools
from bbrt.runtime.containers import release

Operands = list[tuple[int, np.ndarray]]  # element type, and a view of the arena that is valid during the call


def find_function(name: str) -> Callable[..., tuple[Any, ...]]:
    family, _, function = name.partition(".")
    if family.isidentifier():
        module = importlib.import_module(f"bbrt.runtime.hosted.{family}")
        if function in module.__all__:
            return getattr(module, function)  # type: ignore[no-any-return]
    raise ModelError(f"there is no host function {name!r}")


class Hosting:
    """What all the runs of one program share."""

    def __init__(self, program: Program) -> None:
        self.strings, self._calls = program.strings, program.host_calls
        self._functions: dict[int, Callable[..., tuple[Any, ...]]] = {}
        self._string_handles: dict[str, int] | None = None
        self.lends_objects = False  # whether outputs go to another piece, which leaves them as they are
        self.slots: dict[str, Callable[..., Any]] = {}
        self.runs: Iterator[int] = (
            itertools.count()
        )  # numbers the runs that draw from a seed; a model's programs share it

    def fill_slots(self, bind: Mapping[str, Any]) -> None:
        """Takes from `bind` the Python function for each slot that the program calls."""
        calls = {index: keywords for index, (name, keywords) in enumerate(self._calls) if name == "slots.call"}
        names = dict.fromkeys(str(keywords.get("slot")) for keywords in calls.values())
        if missing := [name for name in names if not callable(bind.get(name))]:
            raise ModelError(f"the slots {missing} were compiled for Python functions; give those in bind=")
        self.slots = {name: bind[name] for name in names}
        for index, keywords in calls.items():
            function = self.slots[str(keywords.get("slot"))]
            self._functions[index] = functools.partial(find_function("slots.call"), **keywords | {"function": function})

    def start(self) -> Host:
        return Host(self)

    @property
    def string_handles(self) -> dict[str, int]:
        if self._string_handles is None:  # functools.cached_property would take a lock, which a fork could leave held
            self._string_handles = {text: handle for handle, text in enumerate(self.strings)}
        return self._string_handles

    def function(self, index: int) -> Callable[..., tuple[Any, ...]]:
        if index not in self._functions:
            name, keywords = self._calls[index]
            found = find_function(name)
            if name == "random.key_offset":
                keywords = {"runs": self.runs}
            self._functions[index] = (
                found(**keywords) if isinstance(found, type) else functools.partial(found, **keywords)
            )
        return self._functions[index]


class Host:
    """The objects of one run. Equal strings share a handle, so kernels can move and compare them."""

    def __init__(self, hosting: Hosting) -> None:
        self._hosting = hosting
        self._strings: list[str] = []  # their handles follow those of the program's own
        self._string_handles: dict[str, int] = {}
        self._objects: dict[int, Any] = {}
        self._numbers = itertools.count()
        self._inputs: list[int] = []
        self._kept = 0

    def _intern(self, text: str) -> int:
        self._string_handles[text] = handle = self._hosting.string_handles.get(
            text, len(self._hosting.strings) + len(self._strings)
        )
        self._strings.append(text)
        return handle

    def handles(self, element: int, value: Any) -> np.ndarray:
        if element == OBJECT:
            self._objects[handle := next(self._numbers)] = value
            return np.array(handle, np.int64)
        strings, known = np.asarray(value, dtype=object), self._string_handles
        found = [known[text] if text in known else self._intern(text) for text in strings.ravel().tolist()]
        return np.array(found, np.int64).reshape(strings.shape)

    def input_handle(self, value: Any) -> np.ndarray:
        handle = self.handles(OBJECT, value)
        self._inputs.append(handle.item())
        return handle

    def open(self, element: int, array: np.ndarray) -> Any:
        if element == OBJECT:
            return self._objects[array.item()]
        if element != STRING:
            return array.copy()
        fixed, added, count = self._hosting.strings, self._strings, len(self._hosting.strings)
        texts = [fixed[handle] if handle < count else added[handle - count] for handle in array.ravel().tolist()]
        return np.array(texts, object).reshape(array.shape)

    def output(self, element: int, array: np.ndarray) -> Any:
        value = self.open(element, array)
        return release(value) if element == OBJECT and not self._hosting.lends_objects else value

    def is_crowded(self, instructions: int) -> bool:
        """Whether enough objects were made since `keep_only` to pay for another search of the instructions."""
        return len(self._objects) > 2 * self._kept + 4 + instructions // 64

    def keep_only(self, handles: Iterable[int]) -> None:
        self._objects = {key: self._objects[key] for key in (*self._inputs, *handles) if key in self._objects}
        self._kept = len(self._objects)

    def call(self, index: int, inputs: Operands, outputs: Operands) -> None:
        results = self._hosting.function(index)(*(self.open(element, array) for element, array in inputs))
        for (element, target), result in zip(outputs, results, strict=True):
            array = self.handles(element, result) if element in (OBJECT, STRING) else np.asarray(result)
            if array.shape != target.shape:
                raise RunError(f"expected a result of shape {list(target.shape)}, found {list(array.shape)}")
            target[...] = with_plain_bools(array)
