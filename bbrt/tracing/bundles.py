"""Bundles: nested tuples, lists and dicts of values. They exist only while tracing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bbrt.tracing.errors import TraceError


def _children(bundle: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(bundle, dict):
        return bundle.items()
    if isinstance(bundle, tuple | list):
        return zip(getattr(bundle, "_fields", range(len(bundle))), bundle)
    return () if bundle is None else None


def named_leaves(bundle: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as "layers.0.w". None is an empty bundle."""
    children = _children(bundle)
    if children is None:
        yield name, bundle
    for key, child in children or ():
        yield from named_leaves(child, f"{name}.{key}" if name else str(key))


def leaves(bundle: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(bundle)]


def outline(bundle: Any) -> str:
    return repr(map_leaves(lambda _: ..., bundle)).replace("Ellipsis", "*")


def map_leaves(function: Callable[..., Any], bundle: Any, *others: Any) -> Any:
    """Applies `function` to each leaf of `bundle` and the leaves at the same place in `others`."""
    children = _children(bundle)
    for other in others:
        alike = (_children(other) is None) == (children is None) and (other is None) == (bundle is None)
        if alike and children is not None and bundle is not None:
            alike = isinstance(other, dict) == isinstance(bundle, dict) and len(other) == len(bundle)
            alike = alike and (not isinstance(bundle, dict) or bundle.keys() == other.keys())
        if not alike:
            raise TraceError(f"expected a bundle like {outline(bundle)}, found {outline(other)}")
    if children is None:
        return function(bundle, *others)
    if bundle is None:
        return None
    if isinstance(bundle, dict):
        return {key: map_leaves(function, child, *(other[key] for other in others)) for key, child in children}
    items = [map_leaves(function, *parts) for parts in zip(bundle, *others)]
    return bundle._make(items) if hasattr(bundle, "_make") else items if isinstance(bundle, list) else tuple(items)


def rebuild(like: Any, items: Iterable[Any]) -> Any:
    """A bundle with the structure of `like` and these leaves."""
    remaining = iter(items)
    return map_leaves(lambda _: next(remaining), like)


def leaves_like(like: Any, bundle: Any) -> list[Any]:
    """The leaves of `bundle`, which must have the structure of `like`, in the order of those of `like`."""
    return leaves(map_leaves(lambda _, leaf: leaf, like, bundle))
