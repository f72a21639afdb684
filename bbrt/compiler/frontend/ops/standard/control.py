"""If and Loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.frontend.subgraphs import Subgraph
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import INT64
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.ir.guards import Undecided, decide
from bbrt.compiler.primitives.control import Body, RankChanges, branch, loop
from bbrt.compiler.primitives.sizes import size_of
from bbrt.compiler.primitives.views import concatenate, reshape

MAX_PEELED_DEPTH = 4  # each level of loops whose first iteration is compiled apart doubles the program


@operator
def If(condition: Value, *, then_branch: Body, else_branch: Body) -> list[Value]:
    return branch(condition, then_branch, else_branch)


@operator
def Loop(limit: Value | None = None, condition: Value | None = None, *initial: Value, body: Body) -> list[Value]:
    """As in ONNX Runtime, the body can stop the loop even where the node has no condition."""
    graph = body.graph if isinstance(body, Subgraph) else None  # the tracer gives a plain function
    require(graph is None or len(graph.inputs) >= 2, "its body must take a counter and a condition")
    shapes = [(), ()] if graph is None else [graph.scalar_shape(value) for value in graph.inputs[:2]]

    def iteration(counter: Value, going: Value, *carried: Value) -> list[Value]:
        return list(body(reshape(counter, shapes[0]), reshape(going, shapes[1]), *carried))

    try:
        return loop(limit, condition, initial, iteration, identity=graph)
    except RankChanges:
        if builder().depth >= MAX_PEELED_DEPTH:
            raise
    # A sum that starts as a scalar settles on its rank in the first iteration, which therefore goes before the loop.
    runs = dims.both(dims.less(0, size_of(limit)) if limit else 1, size_of(condition) if condition else 1)
    if not decide(dims.select(runs, 1, 0), "whether it runs at all", guess=1):
        raise Undecided("it does not run, so its outputs keep their first ranks")
    going, *results = iteration(constant(0, INT64), constant(True), *initial)
    count = len(initial)
    rest = loop(limit and limit - 1, going, results[:count], lambda index, *more: iteration(index + 1, *more))
    pairs = zip(results[count:], rest[count:])
    stacks = [concatenate(reshape(first, (1, *first.shape)), later, axis=0) for first, later in _alike(pairs)]
    return rest[:count] + stacks


def _alike(pairs: Iterable[tuple[Value, Value]]) -> Iterator[tuple[Value, Value]]:
    """Each first item, and the later ones in its shape: where there are none, their sizes say nothing."""
    for first, later in pairs:
        if later.rank != first.rank + 1:
            raise Undecided("a scan output changes its rank, unless the loop runs only once")
        for size, other in zip(first.shape, later.shape[1:]):
            is_alike = dims.select(later.shape[0], dims.equal(size, other), 1)
            require(is_alike, "a scan output's size changes from {0} to {1}", size, other)
        yield first, reshape(later, (later.shape[0], *first.shape))
