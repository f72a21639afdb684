"""Checks on axes and sizes. What cannot be decided now is checked by `bind`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder, primitive
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.graph import Shape, Value
from bbrt.errors import ModelError


@primitive(lambda **_: [], pure=False, final=True)
def requirement(*, condition: Dim, message: str, details: tuple[Dim, ...]) -> None:
    """Fails the run unless the condition holds."""


def require(condition: Dim | bool, message: str, *details: Any) -> None:
    """{0}, {1}... in `message` stand for the details, which may be sizes."""
    sizes: list[Dim] = []
    for number, detail in enumerate(details):
        if isinstance(detail, dims.Formula) and isinstance(condition, dims.Formula):
            message = message.replace(f"{{{number}}}", f"{{{len(sizes)}}}")
            sizes.append(detail)
        else:
            message = message.replace(f"{{{number}}}", str(detail))
    if not isinstance(condition, dims.Formula):
        if not condition:
            raise ModelError(message)
    elif dims.bounds(condition)[0] <= 0 and ("required", condition) not in builder().memory:
        builder().memory["required", condition] = True
        symbols = sorted(dims.symbols_of(condition), key=lambda symbol: symbol.serial)
        origins = "; ".join(symbol.origin for symbol in symbols)
        requirement(condition=condition, message=f"{message} (from {origins})", details=tuple(sizes))


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    require(value in choices, "{0} must be one of {1}; found {2}", name, ", ".join(map(repr, choices)), repr(value))


def _unify(a: Dim, b: Dim) -> None:
    """Lets the newer of two equal sizes stand for the other, if it is a symbol that is known no sooner."""
    symbols = [atom for size in (a, b) if isinstance(atom := dims.sole_atom(size), Symbol)]
    for symbol in sorted(symbols, key=lambda symbol: -symbol.serial):
        other = b if symbol.size == a else a
        others = dims.symbols_of(other)
        if symbol not in others and all(used.input is not None or used.serial < symbol.serial for used in others):
            if dims.bounds(other)[0] >= symbol.low:
                symbol.replace_by(other)
            return


def same_size(a: Dim, b: Dim, what: str = "sizes") -> Dim:
    """Requires two sizes to be equal, and gives the simpler."""
    a, b = dims.resolve(a), dims.resolve(b)
    if a == b:
        return a
    require(dims.equal(a, b), what + " must be equal, but are {0} and {1}", a, b)
    if builder().depth == 0:  # a body might not run, so what it requires proves nothing outside it
        _unify(a, b)
    return b if isinstance(b, int) else dims.resolve(a)


def same_shape(a: Iterable[Dim], b: Iterable[Dim], what: str = "shapes") -> Shape:
    a, b = list(a), list(b)
    clash = len(a) != len(b) or any(dims.equal(first, second) == 0 for first, second in zip(a, b))
    require(not clash, what + " must be equal, but are {0} and {1}", a, b)
    return tuple(same_size(first, second, f"on axis {axis}, {what}") for axis, (first, second) in enumerate(zip(a, b)))


def same_element(*values: Value) -> int:
    require(len({value.element for value in values}) == 1, "expected one element type, found {0}", list(values))
    return values[0].element


def _declared_alike(a: Dim, b: Dim) -> bool:
    """Whether these are axes of two inputs that the model declares under one name, like ids and their mask."""
    first, second = dims.sole_atom(a), dims.sole_atom(b)
    if not isinstance(first, Symbol) or not isinstance(second, Symbol) or None in (first.input, second.input):
        return False
    return first.input != second.input and first.name == second.name


def require_broadcast(size: Dim, target: Dim) -> None:
    message = "a size of {0} does not broadcast to {1}"
    require(dims.either(dims.equal(size, 1), dims.equal(size, target)), message, size, target)


def broadcast_shapes(*shapes: Iterable[Dim]) -> Shape:
    lists = [list(shape) for shape in shapes]
    result = []
    for axis in range(-max(map(len, lists)), 0):
        sizes = list(dict.fromkeys(shape[axis] for shape in lists if -axis <= len(shape) and shape[axis] != 1))
        if len(sizes) > 1:
            require(sum(isinstance(size, int) for size in sizes) < 2, "the shapes {0} do not broadcast", lists)
            for size in sizes[1:]:
                if builder().depth == 0 and _declared_alike(sizes[0], size):
                    same_size(sizes[0], size)
            sizes = [dims.resolve(size) for size in sizes]
            target = dims.broadcast(*sizes)
            for size in sizes:
                require_broadcast(size, target)
            sizes = [target]
        result.append(sizes[0] if sizes else 1)
    return tuple(result)


def checked_axis(axis: Any, rank: int) -> int:
    """An axis from 0 up, given one that may count from the end."""
    require(isinstance(axis, int) and -rank <= axis < rank, "axis {0} is out of range for rank {1}", axis, rank)
    return axis % rank


def checked_axes(axes: Iterable[Any], rank: int) -> tuple[int, ...]:
    result = tuple(checked_axis(axis, rank) for axis in axes)
    require(len(set(result)) == len(result), "the axes {0} repeat", list(result))
    return result
