"""Checks on axes and sizes. What cannot be decided now is checked by `bind`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder
from bbrt.compiler.ir.dims import Dim, Symbol
from bbrt.compiler.ir.graph import Shape, Value
from bbrt.compiler.ir.guards import GUARD, assume, decide, requirement
from bbrt.errors import ModelError

MAX_DESCRIBED = 8  # symbols in a message, which a person has to read
TOKEN_INPUTS = {"input_ids", "token_type_ids", "attention_mask"}  # of one shape, whatever their axes are called


def require(condition: Dim | bool, message: str, *details: Any) -> None:
    """{0}, {1}... in `message` stand for the details, which may be sizes."""
    if not isinstance(condition, dims.Formula):
        if not condition:
            for number, detail in enumerate(details):
                message = message.replace(f"{{{number}}}", str(detail))
            raise ModelError(message)
    elif condition.bounds[0] <= 0 and ("required", condition) not in builder().memory:
        builder().memory["required", condition] = True
        _require_when_run(condition, message, details)


def _require_when_run(condition: dims.Formula, message: str, details: Iterable[Any]) -> None:
    sizes: list[Dim] = []
    for number, detail in enumerate(details):
        if isinstance(detail, dims.Formula):
            message = message.replace(f"{{{number}}}", f"{{{len(sizes)}}}")
            sizes.append(detail)
        else:
            message = message.replace(f"{{{number}}}", str(detail))
    symbols = sorted(condition.symbols, key=lambda symbol: symbol.serial)
    message += f" (from {'; '.join(symbol.description for symbol in symbols[:MAX_DESCRIBED])})"
    if builder().compilation.guesses_late:
        message = GUARD  # it may fail only because a guess was wrong
    requirement(condition=condition, message=message, details=tuple(sizes))


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ModelError(f"{name} must be one of {', '.join(map(repr, choices))}; found {value!r}")


def _is_known_by(symbol: Symbol, other: Symbol) -> bool:
    """Whether a run knows `symbol` by the time that it knows `other`."""
    return symbol.input is not None or (other.input is None and symbol.serial < other.serial)


def _unify(a: Dim, b: Dim) -> None:
    """Lets the newer of two equal sizes give way to the other, if it is a symbol that is known no sooner.

    A size that a loop carries stays: only its last value is known to be equal, and the body sees them all.
    """
    symbols = [atom for size in (a, b) if isinstance(atom := dims.sole_atom(size), Symbol) and not atom.varies]
    for symbol in sorted(symbols, key=lambda symbol: -symbol.serial):
        other = b if symbol.size == a else a
        others = dims.symbols_of(other)
        if symbol not in others and all(_is_known_by(used, symbol) for used in others):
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


def fixed_size(size: Dim, what: str, guess: int | None = None) -> int:
    """A size as a number. If it is open, the model is compiled for each value that runs give it."""
    value = decide(size, what, guess)
    same_size(size, value)
    return value


def same_shape(a: Iterable[Dim], b: Iterable[Dim], what: str = "shapes") -> Shape:
    a, b = list(a), list(b)
    clash = len(a) != len(b) or any(dims.equal(first, second) == 0 for first, second in zip(a, b))
    require(not clash, what + " must be equal, but are {0} and {1}", a, b)
    return tuple(same_size(first, second, f"on axis {axis}, {what}") for axis, (first, second) in enumerate(zip(a, b)))


def same_element(*values: Value) -> int:
    require(len({value.element for value in values}) == 1, "expected one element type, found {0}", list(values))
    return values[0].element


def declared_alike(a: Dim, b: Dim) -> bool:
    """Whether these are axes of two inputs that the model declares under one name, like ids and their mask."""
    first, second = dims.sole_atom(a), dims.sole_atom(b)
    if not isinstance(first, Symbol) or not isinstance(second, Symbol) or None in (first.input, second.input):
        return False
    return first.input != second.input and (first.name == second.name or {first.input, second.input} <= TOKEN_INPUTS)


def _assume_equal(a: Dim, b: Dim) -> None:
    """Such axes nearly always are equal, which saves every kernel after them a stride that might be zero."""
    is_one = dims.either(dims.equal(a, 1), dims.equal(b, 1))
    require(dims.either(dims.equal(a, b), is_one), "sizes must be equal, or one of them 1, but are {0} and {1}", a, b)
    if assume(dims.equal(a, b)):
        same_size(a, b)


def require_broadcast(size: Dim, target: Dim) -> None:
    if size != 1 and size != target:
        message = "a size of {0} does not broadcast to {1}"
        require(dims.either(dims.equal(size, 1), dims.equal(size, target)), message, size, target)


def broadcast_shapes(*shapes: Iterable[Dim]) -> Shape:
    lists = [list(shape) for shape in shapes]
    varied = [shape for shape in lists if shape.count(1) < len(shape)] or lists[:1]
    if varied.count(varied[0]) == len(varied) and len(varied[0]) == max(map(len, lists)):
        return tuple(varied[0])  # the usual case: one shape, beside scalars at most
    result = []
    for axis in range(-max(map(len, lists)), 0):
        sizes = list(dict.fromkeys(shape[axis] for shape in lists if -axis <= len(shape) and shape[axis] != 1))
        if len(sizes) > 1:
            require(sum(isinstance(size, int) for size in sizes) < 2, "the shapes {0} do not broadcast", lists)
            for size in sizes[1:]:
                if builder().depth == 0 and declared_alike(sizes[0], size):
                    _assume_equal(dims.resolve(sizes[0]), dims.resolve(size))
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
