"""If and Loop."""

from __future__ import annotations

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import INT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.control import Body, RankChanges, branch, loop
from bbrt.compiler.primitives.sizes import size_of
from bbrt.compiler.primitives.views import concatenate, reshape


@operator
def If(condition: Value, *, then_branch: Body, else_branch: Body) -> list[Value]:
    return branch(condition, then_branch, else_branch)


@operator
def Loop(limit: Value | None = None, condition: Value | None = None, *initial: Value, body: Body) -> list[Value]:
    try:
        return loop(limit, condition, initial, body)
    except RankChanges as error:
        runs = dims.both(dims.less(0, size_of(limit)) if limit else 1, size_of(condition) if condition else 1)
        require(runs, "{0}, so it must run at least once", error)
    # A sum that starts as a scalar settles on its rank in the first iteration, which therefore goes before the loop.
    going, *results = body(constant(0, INT64), constant(True), *initial)
    count = len(initial)
    rest = loop(limit and limit - 1, condition and going, results[:count], lambda index, *more: body(index + 1, *more))
    pairs = zip(results[count:], rest[count:])
    return rest[:count] + [concatenate(reshape(first, (1, *first.shape)), later, axis=0) for first, later in pairs]
