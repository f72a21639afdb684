"""What the compiler does about a size or rank that it cannot prove: it goes ahead, and leaves a guard.

A guard is a requirement with no message. A run that fails one is not an error: the model is then compiled in pieces,
each for the sizes that the run has reached (see compiler/pieces.py). Such a compile has an `example` and never guesses.
"""

from __future__ import annotations

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import Builder, builder, primitive
from bbrt.compiler.ir.dims import Dim, Formula
from bbrt.compiler.ir.graph import Node
from bbrt.errors import ModelError

GUARD = ""  # its message


class Undecided(ModelError):
    """Compiling cannot go on without a size or rank that only a run can tell."""


@primitive(lambda **_: [], pure=False, final=True)
def requirement(*, condition: Dim, message: str, details: tuple[Dim, ...]) -> None:
    """Fails the run unless the condition holds."""


def _guard(condition: Dim, graph: Builder) -> None:
    if ("required", condition) not in graph.memory:
        graph.memory["required", condition] = True
        graph.add(Node(requirement, [], [], {"condition": condition, "message": GUARD, "details": ()}, graph.sources))


def in_example(size: Dim) -> int | None:
    """The size in the run that a piece is compiled for, if the shapes of the piece's inputs tell it."""
    example = builder().compilation.example
    value = None if example is None else dims.substitute(size, example)
    return value if isinstance(value, int) else None


def assume(condition: Dim) -> bool:
    """Whether to compile for the usual case, in which the condition holds. The caller can also do without it."""
    current = builder()
    if not isinstance(condition, Formula) or dims.bounds(condition)[0] > 0:
        return condition != 0
    if current.compilation.example is not None and (current.depth or not in_example(condition)):
        return False  # a piece checks its guards before it starts
    _guard(condition, current)
    return True


def decide(size: Dim, what: str, guess: int | None = None) -> int:
    """The value of a size that the caller cannot do without, such as one that gives a rank."""
    size, current = dims.resolve(size), builder()
    compilation = current.compilation
    if not isinstance(size, Formula):
        return size
    if (value := in_example(size)) is not None:
        _guard(dims.equal(size, value), current.outermost)
        return value
    if guess is None or compilation.example is not None:
        raise Undecided(f"{what} is not known until the model runs")
    compilation.has_guessed = True
    if current.depth or any(symbol.input is None for symbol in dims.symbols_of(size)):
        compilation.guesses_late = True
    _guard(dims.equal(size, guess), current)
    return guess
