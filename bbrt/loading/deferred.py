"""Models with inputs whose rank is not declared. They are compiled when a call shows it."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from bbrt.errors import ModelError
from bbrt.program import Port, Program
from bbrt.runtime import arguments
from bbrt.runtime.model import Model

if TYPE_CHECKING:
    from bbrt.runtime.profile import Profile

Shapes = dict[str, tuple[None, ...]]


class UnknownRank(ModelError):
    """The ranks of these inputs are neither declared nor given. `outline` has the model's ports and metadata."""

    def __init__(self, names: list[str], outline: Program) -> None:
        listed, example = ", ".join(map(repr, names)), {names[0]: ("n", 3)}
        super().__init__(f"the rank of input {listed} is not declared; give it to `load`, as in shapes={example}")
        self.names, self.outline = names, outline

    def __reduce__(self) -> tuple[Any, ...]:
        return UnknownRank, (self.names, self.outline)


def outline_of(inputs: list[Port], outputs: list[Port], metadata: dict[str, str]) -> Program:
    """A program with no instructions."""
    nothing = np.zeros(0, np.int64)
    return Program(inputs, outputs, [], nothing, nothing, nothing, [], 0, [], [], [], [], [], metadata)


def _rank(port: Port, container: Any, value: Any) -> int:
    """Of a tensor, or of the first that is inside an object. Where there is none, the run reads none."""
    if container is None or container[0] == "tensor":
        return arguments.as_array(port, value).ndim
    if container[0] == "optional":
        return 1 if value is None else _rank(port, container[1], value)
    return _rank(port, container[1], value[0]) if isinstance(value, list | tuple) and value else 1


class DeferredModel(Model):
    """Keeps one compiled model for each combination of ranks. A shape that is not known reads ("...",)."""

    def __init__(self, unknown: UnknownRank, compile: Callable[[Shapes], Model], threads: int) -> None:
        self._outline, self._problem, self._compile, self._threads = unknown.outline, str(unknown), compile, threads
        self._undeclared = [port for port in unknown.outline.inputs if port.name in unknown.names]
        self._models: dict[tuple[int, ...], Model] = {}

    @property
    def program(self) -> Program:
        return self._outline

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def scratch_bytes(self) -> int:
        return sum(model.scratch_bytes for model in list(self._models.values()))

    def _model_for(self, feed: Mapping[str, Any]) -> Model:
        feed = arguments.check_feed(self._outline, feed)
        ranks = tuple(_rank(port, port.container, feed[port.name]) for port in self._undeclared)
        if ranks not in self._models:  # two threads may both compile, but a lock could be left held by a fork
            shapes = {port.name: (None,) * rank for port, rank in zip(self._undeclared, ranks)}
            self._models.setdefault(ranks, self._compile(shapes))
        return self._models[ranks]

    def run(self, feed: Mapping[str, Any], outputs: Any = None, out: Any = None, timeout: Any = None) -> dict[str, Any]:
        return self._model_for(feed).run(feed, outputs, out, timeout)  # type: ignore[no-any-return]

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        return self._model_for(arguments.name_inputs(self._outline, positional, named))(*positional, **named)

    def profile(self, feed: Mapping[str, Any], repeats: int = 10) -> "Profile":
        return self._model_for(feed).profile(feed, repeats)

    def explain(self) -> str:
        listings = [model.explain() for model in list(self._models.values())]
        return "\n\n".join(listings) or f"nothing is compiled until the first call: {self._problem}"

    def trim(self) -> None:
        for model in list(self._models.values()):
            model.trim()

    def _refuse(self, action: str) -> NoReturn:
        raise ModelError(f"the model cannot be {action}: {self._problem}")

    def save(self, path: str | os.PathLike[str]) -> None:
        self._refuse("saved")

    def __reduce__(self) -> tuple[Any, ...]:
        unknown = UnknownRank([port.name for port in self._undeclared], self._outline)
        return DeferredModel, (unknown, self._compile, self._threads)

    def stream(self, carry: Mapping[str, str], initial: Mapping[str, Any] | None = None) -> NoReturn:
        self._refuse("streamed")
