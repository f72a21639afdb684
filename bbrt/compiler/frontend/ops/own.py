"""The operators of the domain `bbrt` that traced functions use, and ONNX's Gradient."""

from __future__ import annotations

from collections.abc import Sequence

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.elements import FLOATS
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.control import Body, loop
from bbrt.compiler.primitives.indexing import gather
from bbrt.compiler.primitives.random import KEY, derive_key, draw
from bbrt.compiler.primitives.sizes import checked_size, sizes_of
from bbrt.compiler.primitives.triangular import cholesky, solve_triangular
from bbrt.compiler.primitives.views import full
from bbrt.compiler.transforms import recorded


@operator(domain="bbrt")
def Cholesky(a: Value) -> Value:
    return cholesky(a)


@operator(domain="bbrt")
def SolveTriangular(a: Value, b: Value, *, lower: int) -> Value:
    return solve_triangular(a, b, lower=bool(lower))


def _key(x: Value) -> Value:
    require(x.type == KEY, "expected an int64 scalar, as a key is; found {0}", x)
    return x


@operator(domain="bbrt")
def DeriveKey(key: Value, number: Value) -> Value:
    return derive_key(_key(key), _key(number))


@operator(domain="bbrt")
def Draw(key: Value, shape: Value, *, distribution: str, dtype: int) -> Value:
    return draw(_key(key), distribution=distribution, shape=tuple(map(checked_size, sizes_of(shape))), element=dtype)


def _with_gradients(body: Body, inputs: Sequence[Value], count: int) -> list[Value]:
    from bbrt.compiler.transforms.reverse import Tape

    for x in inputs[:count]:
        require(x.element in FLOATS, "only floats have gradients; found {0}", x)
    graph, operands = recorded(body, inputs)
    tape = Tape(graph, operands, graph.inputs[:count])
    seed = full(tape.outputs[0].shape, 1, tape.outputs[0].element)
    return [*tape.outputs, *tape.pull_back([seed])]


@operator(domain="bbrt")
def Grad(*inputs: Value, body: Body) -> list[Value]:
    """The body's results, and then the gradient of the first of them with respect to each input."""
    return _with_gradients(body, inputs, len(inputs))


@operator(domain="ai.onnx.preview.training")
def Gradient(*inputs: Value, xs: Sequence[str], y: str, zs: Sequence[str] = (), body: Body) -> list[Value]:
    """passes/gradients.py supplies the body."""
    return _with_gradients(body, inputs, len(xs))[1:]


@operator(domain="bbrt")
def Vmap(first: Value, *others: Value, body: Body) -> list[Value]:
    """The body's results for each entry of the inputs' first axis, stacked."""
    from bbrt.compiler.transforms.batching import batched, is_ragged

    inputs = [first, *others]
    for x in others:
        same_size(first.shape[0], x.shape[0], "the sizes of the mapped axes")
    graph, operands = recorded(body, [Value(Type(x.element, x.shape[1:])) for x in inputs])
    mapped, size = graph.inputs[: len(inputs)], first.shape[0]
    if is_ragged(graph, mapped):
        return loop(
            tensor_of(size), None, [], lambda at, going: [going, *body(*(gather(x, at, axis=0) for x in inputs))]
        )
    return batched(graph, [*inputs, *operands[len(inputs) :]], mapped, size)
