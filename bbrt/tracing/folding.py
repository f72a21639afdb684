"""`reduce` and `sort`, whose functions are written for single elements and run on whole arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bbrt.compiler.ir.building import building
from bbrt.compiler.ir.graph import Type, Value
from bbrt.tracing.bundles import leaves, map_leaves, rebuild
from bbrt.tracing.control import scan, while_loop
from bbrt.tracing.errors import TraceError
from bbrt.tracing.jitting import also_outside_traces
from bbrt.tracing.numpy.reductions import merge_axes
from bbrt.tracing.numpy.shapes import axes_of
from bbrt.tracing.recording import Scope, inner_scope, traced
from bbrt.tracing.transforms import vmap

_ELEMENTWISE = frozenset(
    "Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Cos Div Equal Exp Floor Greater "  # noqa: SIM905
    "GreaterOrEqual IsInf IsNaN Less LessOrEqual Log Max Min Mod Mul Neg Not Or Pow Round Sign Sin Sqrt Sub Tanh Where "
    "Xor".split()
)
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda x, init: x.sum(-1).astype(x.dtype) + init,
    "Mul": lambda x, init: x.prod(-1).astype(x.dtype) * init,
    "Max": lambda x, init: x.max(-1, initial=init),
    "Min": lambda x, init: x.min(-1, initial=init),
}


def _on_scalars(function: Callable[..., Any], *bundles: Any) -> Scope:
    with building(), inner_scope() as scope:
        scalars = map_leaves(lambda x: scope.parameter(Value(Type(x.value.element, ()))), bundles)
        scope.finish(leaves(function(*scalars)))
    if any(output.ndim for output in scope.outputs):
        raise TraceError(f"a function of single elements must give scalars; found {scope.outputs}")
    return scope


def _on_arrays(function: Callable[..., Any], probe: Scope) -> Callable[..., Any]:
    """For bundles of arrays of one shape. Plain arithmetic needs no vmap, and so stays standard ONNX."""
    varying, plain = dict.fromkeys(probe.inputs), True
    for record in probe.records:
        if any(value in varying for value in record.reads):
            varying.update(dict.fromkeys(record.outputs))
            plain = plain and not record.domain and record.operator in _ELEMENTWISE
            plain = plain and not any(output.ndim for output in record.outputs)

    def call(*bundles: Any) -> Any:
        shape = leaves(bundles)[0].shape
        if plain:
            return map_leaves(lambda y: np.broadcast_to(traced(y), shape), function(*bundles))  # type: ignore[call-overload]
        return map_leaves(lambda y: y.reshape(shape), vmap(function)(*map_leaves(np.ravel, bundles)))

    return call


def _alike(x: Any) -> Any:
    arrays = [traced(leaf) for leaf in leaves(x)]
    return rebuild(x, arrays if len(arrays) == 1 else np.broadcast_arrays(*arrays))  # type: ignore[arg-type]


@also_outside_traces
def reduce(combine: Callable[[Any, Any], Any], x: Any, init: Any, axes: Any = None) -> Any:
    """Folds the elements along `axes` into `init`, in order, with `combine(total, element)`. `x` may be a bundle."""
    rows = map_leaves(lambda each: merge_axes(each, tuple(sorted(axes_of(axes, each.ndim)))), _alike(x))
    init = map_leaves(lambda each, start: traced(start, each.dtype), rows, init)
    probe = _on_scalars(combine, init, rows)
    for only in probe.records if len(probe.records) == 1 == len(leaves(rows)) else ():
        is_whole = {*only.inputs} == {*probe.inputs} and {*only.outputs} == {*probe.outputs}
        if is_whole and not only.domain and only.operator in _REDUCTIONS:
            return map_leaves(_REDUCTIONS[only.operator], rows, init)
    totals = map_leaves(lambda each, start: np.broadcast_to(start, each.shape[:-1]), rows, init)
    step = _on_arrays(combine, probe)
    columns = map_leaves(lambda each: np.moveaxis(each, -1, 0), rows)
    return scan(lambda total, column: (step(total, column), None), totals, columns)[0]


def _picked(bundle: Any, order: Any) -> Any:
    return map_leaves(lambda each: np.take_along_axis(each, order, -1), bundle)


def _order_by(less: Callable[[Any, Any], Any], keys: Any) -> Any:
    """A bitonic network in which every comparison sorts upwards, so that it suits any length. Ties go by position."""
    first, compare = leaves(keys)[0], _on_arrays(less, _on_scalars(less, keys, keys))
    length = first.shape[-1]
    places = np.arange(length, like=first)

    def exchange(state: Any) -> Any:
        order, block, distance = state
        partners = places ^ np.where(2 * distance == block, block - 1, distance)
        partners = np.where(partners < length, partners, places)
        low, high = order[..., np.minimum(places, partners)], order[..., np.maximum(places, partners)]
        a, b = _picked(keys, low), _picked(keys, high)
        swapped = compare(b, a) | (~compare(a, b) & (high < low))
        is_last = distance == 1
        order = np.where(swapped, order[..., partners], order)
        return order, np.where(is_last, 2 * block, block), np.where(is_last, block, distance // 2)

    start = np.broadcast_to(places, first.shape), np.int64(2), np.int64(1)
    return while_loop(lambda state: state[1] < 2 * length, exchange, start)[0]


@also_outside_traces
def sort(
    x: Any, axis: int = -1, key: Callable[[Any], Any] | None = None, less: Callable[[Any, Any], Any] | None = None
) -> Any:
    """A stable sort, by `key(element)` if given, and by `less(a, b)` if given. Bundles compare leaf by leaf."""
    keys = rows = map_leaves(lambda each: np.moveaxis(each, axis, -1), _alike(x))
    if key is not None:
        keys = _on_arrays(key, _on_scalars(key, rows))(rows)
    if less is not None:
        order = _order_by(less, keys)
    else:
        *others, last = leaves(keys)
        order = np.argsort(last)
        for each in reversed(others):
            order = _picked(order, np.argsort(_picked(each, order)))
    return map_leaves(lambda each: np.moveaxis(each, -1, axis), _picked(rows, order))
