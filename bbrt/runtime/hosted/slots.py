"""Calls of the Python functions that fill slots.

A template is a bundle as plain data: a leaf's position, None, or {"tuple" or "list": [...]} or {"dict": {...}}.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bbrt.errors import RunError
from bbrt.program import dtype_of

__all__ = ["call", "unpack"]


def filled_in(template: Any, leaf: Callable[[int], Any]) -> Any:
    if not isinstance(template, dict):
        return None if template is None else leaf(template)
    ((kind, children),) = template.items()
    if kind == "dict":
        return {key: filled_in(child, leaf) for key, child in children.items()}
    return (tuple if kind == "tuple" else list)(filled_in(child, leaf) for child in children)


def _leaves(template: Any, bundle: Any) -> Iterator[Any]:
    if not isinstance(template, dict):
        yield from () if template is None else (bundle,)
        return
    ((kind, children),) = template.items()
    keys = children if kind == "dict" else range(len(children))
    fits = isinstance(bundle, dict if kind == "dict" else tuple | list) and len(bundle) == len(children)
    if not fits or (kind == "dict" and bundle.keys() != children.keys()):
        raise RunError(f"expected results like {filled_in(template, lambda _: 'array')}, found {bundle!r:.200}")
    for key in keys:
        yield from _leaves(children[key], bundle[key])


def _checked(result: Any, element: int, sizes: list[Any], named: dict[str, int]) -> np.ndarray:
    """Converts as a model's inputs do: between floats, between integers that fit, and Python numbers by value."""
    array, dtype = np.asarray(result), dtype_of(element)
    kinds = {"f": "f" if isinstance(result, np.ndarray) else "fiu", "i": "iu", "u": "iu", "O": "OU"}
    fits = array.dtype == dtype or array.dtype.kind in kinds.get(dtype.kind, "")
    fits = fits and (dtype.kind not in "iu" or np.array_equal(array.astype(dtype), array))
    wanted = [
        named.setdefault(size, found) if isinstance(size, str) else size for size, found in zip(sizes, array.shape)
    ]
    if not fits or array.ndim != len(sizes) or tuple(wanted) != array.shape:
        expected = wanted if array.ndim == len(sizes) else sizes
        raise RunError(f"expected a result of type {dtype}{expected}, found {array.dtype}{list(array.shape)}")
    return array.astype(dtype, copy=False)


def call(
    *inputs: np.ndarray,
    slot: str,
    function: Callable[..., Any],
    arguments: Any,
    returns: Any,
    types: list[tuple[int, list[Any]]],
    given: list[str],
    found: list[str],
) -> tuple[Any, ...]:
    """The last inputs are the sizes named in `given`. With `found`, gives one object of results, and those sizes."""
    positional, keywords = filled_in(arguments, inputs.__getitem__)
    named = {name: int(size) for name, size in zip(given, inputs[len(inputs) - len(given) :])}
    try:
        bundle = function(*positional, **keywords)
    except Exception as error:
        raise RunError(f"the function in slot {slot!r} raised {error!r}") from error
    try:
        results = tuple(_checked(result, *type, named) for result, type in zip(_leaves(returns, bundle), types))
    except (RunError, ValueError) as error:
        raise RunError(f"slot {slot!r}: {error}") from None
    return (results, [named[name] for name in found]) if found else results


def unpack(results: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    return results
