"""Branches and loops, recorded as ONNX's If and Loop. Their functions may use outer traced values freely."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import building
from bbrt.compiler.ir.elements import BOOL, INT64
from bbrt.compiler.ir.graph import Type, Value
from bbrt.tracing.bundles import leaves, leaves_like, rebuild
from bbrt.tracing.errors import TraceError
from bbrt.tracing.jitting import also_outside_traces
from bbrt.tracing.numpy.elementwise import result_type
from bbrt.tracing.recording import Scope, inner_scope, record, traced
from bbrt.tracing.values import Traced

PLACEHOLDER = (True,)  # ONNX wants a result of every body, even of one that is there for its effects


def record_with_bodies(operator: str, inputs: Sequence[Any], count: int, **scopes: Scope) -> list[Traced]:
    """The compiler is shown each body's results, which is all that types depend on, so no body is lowered twice."""
    bodies = {name: lambda *_, scope=scope: [each.value for each in scope.outputs] for name, scope in scopes.items()}
    return record(operator, inputs, scopes, count, bodies=bodies)


def truth(predicate: Any) -> Traced:
    value = traced(predicate)
    if value.dtype != np.bool_ or value.value.size != 1:
        raise TraceError(f"a condition is one bool, not {value!r}; np.where chooses element by element")
    return value.reshape(()) if value.ndim else value


def _may_match(a: Traced, b: Traced) -> bool:
    return a.ndim == b.ndim and all(dims.equal(*sizes) != 0 for sizes in zip(a.value.shape, b.value.shape))


@also_outside_traces
def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`. Both give bundles of one structure, type and rank."""
    predicate = truth(predicate)
    arguments = rebuild(operands, map(traced, leaves(operands)))
    with building(), inner_scope() as first:
        result = if_true(*arguments)
        firsts = [traced(leaf) for leaf in leaves(result)]
    with building(), inner_scope() as second:
        seconds = [traced(leaf) for leaf in leaves_like(result, if_false(*arguments))]
    dtypes = [result_type(*pair) for pair in zip(firsts, seconds)]
    for a, b, dtype in zip(firsts, seconds, dtypes):
        if a.ndim != b.ndim or any(each.dtype != dtype and not each.weak for each in (a, b)):
            raise TraceError(f"the branches of cond give {a!r} and {b!r}")
    for scope, outputs in ((first, firsts), (second, seconds)):
        with inner_scope(resumed=scope):
            scope.finish([*map(traced, outputs, dtypes)] or PLACEHOLDER)
    results = record_with_bodies("If", [predicate], len(first.outputs), then_branch=first, else_branch=second)
    for value, a, b in zip(results, firsts, seconds):
        value.weak = a.weak and b.weak
    return rebuild(result, results)


def next_carried(before: Traced, after: Traced, what: str = "a loop's carried value") -> Traced:
    converts = after.weak and result_type(before, after) == before.dtype
    if not _may_match(before, after) or not (before.dtype == after.dtype or converts):
        raise TraceError(f"{what} must keep its type, but {before!r} becomes {after!r}")
    after = after if after.dtype == before.dtype else traced(after, before.dtype)
    return after if after.value.shape == before.value.shape else after.reshape(before.shape)


def _loop(limit: Any, test: Callable[[Any], Any] | None, init: Any, step: Callable[..., Any]) -> tuple[Any, Any]:
    """`step` maps the counter and the carried bundle to the next such bundle, and a bundle of items to stack."""
    initial = [traced(leaf) for leaf in leaves(init)]
    while True:
        with building(), inner_scope() as body:
            counter, going = (body.parameter(Value(Type(element, ()))) for element in (INT64, BOOL))
            before = [body.parameter(Value(each.value.type), each.weak) for each in initial]
            carried, items = step(counter, rebuild(init, before))
            after = [traced(leaf) for leaf in leaves_like(init, carried)]
            dtypes = [result_type(old, new) if old.weak else old.dtype for old, new in zip(before, after)]
            if dtypes == [each.dtype for each in before]:
                after = [*map(next_carried, before, after)]
                going = truth(test(rebuild(init, after))) if test else going
                body.finish([going, *([*after, *leaves(items)] or PLACEHOLDER)])
                break
        # A Python number starts as the type that the step gives it, so the step is traced again.
        initial = [each if each.dtype == dtype else traced(each, dtype) for each, dtype in zip(initial, dtypes)]
    inputs = [None if limit is None else traced(limit, np.int64), test and truth(test(rebuild(init, initial)))]
    results = record_with_bodies("Loop", [*inputs, *initial], len(body.outputs) - 1, body=body)
    for value, old, new in zip(results, before, after):
        value.weak = old.weak and new.weak
    return rebuild(init, results), rebuild(items, results[len(initial) :])


@also_outside_traces
def while_loop(test: Callable[[Any], Any], step: Callable[[Any], Any], init: Any, max_steps: Any = None) -> Any:
    """Replaces the bundle `init` by `step` of it while `test` of it holds. With `max_steps` it has a gradient."""
    return _loop(max_steps, test, init, lambda counter, carried: (step(carried), None))[0]


@also_outside_traces
def scan(step: Callable[[Any, Any], Any], init: Any, xs: Any = None, length: Any = None, reverse: bool = False) -> Any:
    """Runs `step(carry, x) -> (carry, y)` along the first axis of the bundle `xs`, or `length` times.

    Gives the last carry, and the ys stacked in the order of `xs`.
    """
    arrays = [traced(leaf) for leaf in leaves(xs)]
    if (length is None and not arrays) or any(not each.ndim for each in arrays):
        raise TraceError(f"scan needs arrays with an axis to scan, or a length; found {arrays}")
    length = arrays[0].shape[0] if length is None else length
    for index, each in enumerate(arrays):
        if isinstance(length, int) and isinstance(each.shape[0], int) and each.shape[0] != length:
            raise TraceError(f"scan needs one length, but {each!r} does not have {length}")
        arrays[index] = each.reshape(length, *each.shape[1:])  # which checks open lengths when the model runs
    arrays = [each[::-1] for each in arrays] if reverse else arrays

    def iteration(counter: Traced, carried: Any) -> Any:
        result = step(carried, rebuild(xs, [each[counter] for each in arrays]))
        if not isinstance(result, tuple) or len(result) != 2:
            raise TraceError(f"the step of a scan returns (carry, y), where y may be None; found {result!r}")
        return result

    last, ys = _loop(length, None, init, iteration)
    return last, rebuild(ys, [each[::-1] for each in leaves(ys)]) if reverse else ys
