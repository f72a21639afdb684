"""Slots: typed calls that are filled in when the model is compiled."""

from __future__ import annotations

import itertools
import json
from typing import Any

import numpy as np

from bbrt.compiler.ir.dims import Symbol
from bbrt.compiler.ir.graph import Type
from bbrt.tracing.bundles import leaves, map_leaves, rebuild
from bbrt.tracing.errors import TraceError
from bbrt.tracing.modules import output_names
from bbrt.tracing.recording import current, record_node, traced
from bbrt.tracing.specs import Spec, fixed_spec, spec_of


def template_of(bundle: Any) -> str:
    """In the form that `bbrt.runtime.hosted.slots` reads."""
    positions = itertools.count()

    def plain(part: Any) -> Any:
        if isinstance(part, dict):
            if not all(isinstance(key, str) for key in part):
                raise TraceError(f"a slot's dicts need strings as keys; found {list(part)}")
            return {"dict": {key: plain(child) for key, child in part.items()}}
        if isinstance(part, tuple | list):
            return {"list" if isinstance(part, list) else "tuple": [plain(child) for child in part]}
        return None if part is None else next(positions)

    return json.dumps(plain(bundle))


class Slot:
    """Called like a module, and filled by `bbrt.compile(..., bind={name: ...})`.

    `returns` is a type or a bundle of types. A size with the name of one of the model's input sizes is that size; any
    other open size is up to the filling.
    """

    def __init__(self, name: str, returns: Any = None) -> None:
        if not isinstance(name, str) or not name:
            raise TraceError(f"a slot's name is a string, not {name!r}")
        self.name, self.returns = name, map_leaves(spec_of, returns)

    def __repr__(self) -> str:
        return f"Slot({self.name!r}, returns={self.returns})"

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        trace, unnamed = current(), (f"?{number}" for number in itertools.count())
        if trace.slots.setdefault(self.name, self.returns) != self.returns:
            raise TraceError(f"slot {self.name!r} returns both {trace.slots[self.name]} and {self.returns}")
        operands = [traced(leaf) for leaf in leaves((arguments, keywords))]
        specs = [
            Spec(spec.element, tuple(next(unnamed) if size is None else size for size in spec.shape))
            for spec in leaves(self.returns)
        ]
        labels = dict.fromkeys(size for spec in specs for size in spec.shape if isinstance(size, str))
        given = {label: trace.sizes[label] for label in labels if label in trace.sizes}
        sizes: dict[Any, Any] = {label: Symbol(label).size for label in labels}
        sizes |= {label: value.value.shape[axis] for label, (value, axis) in given.items()}
        attributes = {
            "slot": self.name,
            "call": template_of((arguments, keywords)),
            "returns": template_of(self.returns),
            "arguments": [fixed_spec(operand.value).proto for operand in operands],
            "results": [spec.proto for spec in specs],
            "names": output_names(self.returns),
            "sizes": list(given),
        }
        inputs = [*operands, *(np.size(value, axis) for value, axis in given.values())]  # type: ignore[arg-type]
        types = [
            Type(spec.element, [size if isinstance(size, int) else sizes[size] for size in spec.shape])
            for spec in specs
        ]
        attributes = {name: item for name, item in attributes.items() if item}
        return rebuild(self.returns, record_node("Slot", inputs, types, attributes, effect=True))
