"""Operators by name. Each is one function in bbrt/compiler/frontend/ops, whose file is imported when it is needed."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from bbrt.compiler.frontend.tables.operators import FILES
from bbrt.compiler.ir.graph import Operation

INJECTED = frozenset({"opset", "outputs"})
PACKAGE = "bbrt.compiler.frontend.ops"
_HOMES = {(domain, name): file for (file, domain), names in FILES.items() for name in names}


class Operator:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @functools.cached_property
    def inputs(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(parameter.name for parameter in self.parameters if parameter.kind == parameter.KEYWORD_ONLY)

    @functools.cached_property
    def required(self) -> frozenset[str]:
        named = {*self.inputs, *self.keywords} - INJECTED
        return frozenset(each.name for each in self.parameters if each.name in named and each.default is each.empty)

    def takes_any(self, kind: Any) -> bool:
        return any(parameter.kind == kind for parameter in self.parameters)


_operators: dict[tuple[str, str], Operator] = {}


def operator(function: Any = None, *, name: str = "", domain: str = "") -> Any:
    """Registers a function under its own name, or `name`. It returns a value, or several in order.

    Inputs come by position, with None for one that is left out; attributes come as keyword-only arguments, with the
    schema's defaults filled in. An attribute that has the name of a positional parameter, as in older opsets, arrives
    there as a constant. A subgraph arrives as a function from values to a list of values. The keywords `opset` and
    `outputs` (how many the node has) are given to functions that ask for them.
    """
    if function is None:
        return functools.partial(operator, name=name, domain=domain)
    _operators[domain, name or function.__name__] = Operator(function)
    return function


def import_all(package: str) -> None:
    import pkgutil

    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


@functools.cache
def operators() -> dict[tuple[str, str], Operator]:
    import_all(PACKAGE)
    return _operators


def operator_of(operation: Operation) -> Operator | None:
    key = operation.domain, operation.name
    if key not in _operators and key in _HOMES:
        importlib.import_module(f"{PACKAGE}.{_HOMES[key]}")
    return _operators.get(key) or operators().get(key)  # the table only saves time: it may lack a new operator
