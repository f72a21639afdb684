"""Operators by name. Each is one function in bbrt/compiler/frontend/ops, whose file is imported when it is needed."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from bbrt.compiler.frontend.tables.operators import FILES
from bbrt.compiler.ir.graph import Operation
from bbrt.discovery import import_all

INJECTED = frozenset({"opset", "outputs"})
PACKAGE = "bbrt.compiler.frontend.ops"
_HOMES = {(domain, name): file for (file, domain), names in FILES.items() for name in names}


class Operator:
    """A function, and what its signature says."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        self.inputs = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.keywords = frozenset(each.name for each in parameters if each.kind == each.KEYWORD_ONLY)
        self.attributes = self.keywords - INJECTED
        # An input that may be left out has no default if a required one follows it, so its annotation says so.
        named = {*self.inputs, *self.attributes} - {each.name for each in parameters if "None" in str(each.annotation)}
        self.required = frozenset(each.name for each in parameters if each.name in named and each.default is each.empty)
        self.takes_any_inputs = any(each.kind == each.VAR_POSITIONAL for each in parameters)
        self.takes_any_attributes = any(each.kind == each.VAR_KEYWORD for each in parameters)


_functions: dict[tuple[str, str], Callable[..., Any]] = {}
_operator = functools.cache(Operator)  # made on first use: a model needs few of the operators in a file


def operator(function: Any = None, *, name: str = "", domain: str = "") -> Any:
    """Registers a function under its own name, or `name`. It returns a value, or several in order.

    Inputs come by position, with None for one that is left out; attributes come as keyword-only arguments, with the
    schema's defaults filled in. An attribute that has the name of a positional parameter, as in older opsets, arrives
    there as a constant. A subgraph arrives as a function from values to a list of values. The keywords `opset` and
    `outputs` (how many the node has) are given to functions that ask for them.
    """
    if function is None:
        return functools.partial(operator, name=name, domain=domain)
    _functions[domain, name or function.__name__] = function
    return function


@functools.cache
def _import_operators() -> None:
    import_all(PACKAGE)


def operators() -> dict[tuple[str, str], Operator]:
    _import_operators()
    return {key: _operator(function) for key, function in _functions.items()}


def operator_of(operation: Operation) -> Operator | None:
    key = operation.domain, operation.name
    if key in _functions:
        return _operator(_functions[key])
    if key in _HOMES:
        importlib.import_module(f"{PACKAGE}.{_HOMES[key]}")
    if key not in _functions:  # the table only saves time: it may lack a new operator
        _import_operators()
    return _operator(_functions[key]) if key in _functions else None
