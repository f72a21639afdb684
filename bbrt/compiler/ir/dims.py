"""Sizes as formulas over the inputs' sizes.

A `Dim` is an int or a `Formula`: a sum of products of atoms, in normal form, so that `==` proves two sizes equal. An
atom is a symbol or an opaque operation on other sizes. A condition is a `Dim` that holds when it is not zero.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from bbrt.program import MAX_AXIS

LARGEST = 2**63 - 1
MAX_TERMS = 64  # or factors of a term. A larger formula is boxed in one atom, so that arithmetic on it stays cheap.
_serials = itertools.count()
# A model's layers ask the same few questions of the same few sizes. Piper, which asks the most, asks about 2,000.
_remembered = functools.lru_cache(maxsize=4096, typed=True)


class Atom:
    """Atoms are interned, so they compare by identity. Every value they can take lies from `low` to `high`."""

    __slots__ = ("__weakref__", "arguments", "high", "low", "operation", "serial", "symbols")

    def __init__(self, operation: str, arguments: tuple[Dim, ...], low: int, high: int) -> None:
        self.operation, self.arguments, self.low, self.high = operation, arguments, low, high
        self.serial = next(_serials)
        self.symbols: frozenset[Symbol] = symbols_of(*arguments)


class Symbol(Atom):
    """An open axis of an input, or a size that a run finds out. `replacement` is what unification proved it equals."""

    __slots__ = ("description", "input", "name", "replacement", "varies")
    epoch = 0  # changes with every replacement, so that shapes know when to look again

    def __init__(self, name: str, description: str = "", low: int = 0, high: int = MAX_AXIS, input: str | None = None):
        super().__init__("symbol", (), low, high)
        self.name, self.description, self.input, self.symbols = name, description or name, input, frozenset([self])
        self.varies = False  # from one iteration of a loop to the next
        self.replacement: Dim | None = None

    @property
    def size(self) -> Formula:
        return Formula((((self,), 1),))

    def replace_by(self, size: Dim) -> None:
        self.replacement = size
        Symbol.epoch = next(_serials)


Product: TypeAlias = tuple[Atom, ...]


class Formula:
    __slots__ = ("_bounds", "_hash", "_symbols", "terms")

    def __init__(self, terms: tuple[tuple[Product, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self._bounds: tuple[int, int] | None = None
        self._symbols: frozenset[Symbol] | None = None

    @property
    def symbols(self) -> frozenset[Symbol]:
        if self._symbols is None:
            self._symbols = frozenset().union(*[atom.symbols for atoms, _ in self.terms for atom in atoms])
        return self._symbols

    @property
    def bounds(self) -> tuple[int, int]:
        if self._bounds is None:
            low = high = 0
            for atoms, factor in self.terms:
                least = most = factor
                for atom in atoms:
                    corners = least * atom.low, least * atom.high, most * atom.low, most * atom.high
                    least, most = min(corners), max(corners)
                low, high = low + least, high + most
            self._bounds = low, high
        return self._bounds

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is not known until the model runs")

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return 0 if self is other else self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        return describe(self)


Dim: TypeAlias = int | Formula
_interned: weakref.WeakValueDictionary[tuple[str, tuple[Dim, ...]], Atom] = weakref.WeakValueDictionary()


def _serial(atom: Atom) -> int:
    return atom.serial


def terms_of(size: Dim) -> tuple[tuple[Product, int], ...]:
    if isinstance(size, Formula):
        return size.terms
    return (((), int(size)),) if size else ()


def _atoms(size: Dim) -> Iterator[Atom]:
    return (atom for atoms, _ in terms_of(size) for atom in atoms)


def _collect(terms: Iterable[tuple[Product, int]]) -> Dim:
    sums: dict[Product, int] = {}
    for atoms, factor in terms:
        sums[atoms] = sums.get(atoms, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if not any(atoms for atoms, _ in kept):
        return sums.get((), 0)
    total = Formula(tuple(sorted(kept, key=lambda term: (-len(term[0]), [atom.serial for atom in term[0]]))))
    if len(kept) > MAX_TERMS or len(total.terms[0][0]) > MAX_TERMS:
        return _opaque("box", (total,), *bounds(total))
    return total


@_remembered
def _sum(a: Formula, b: Dim) -> Dim:
    return a if b == 0 else _collect([*a.terms, *terms_of(b)])


@_remembered
def _product(a: Formula, b: Dim) -> Dim:
    if b == 1:
        return a
    pairs = itertools.product(a.terms, terms_of(b))
    return _collect([(tuple(sorted(x + y, key=_serial)), m * n) for (x, m), (y, n) in pairs])


def _opaque(operation: str, arguments: Iterable[Dim], low: int, high: int) -> Dim:
    if low == high:
        return low
    key = (operation, tuple(arguments))
    atom = _interned.get(key) or _interned.setdefault(key, Atom(*key, max(low, -LARGEST - 1), min(high, LARGEST)))
    return Formula((((atom,), 1),))


def sole_atom(size: Dim) -> Atom | None:
    if isinstance(size, Formula) and len(size.terms) == 1 and len(size.terms[0][0]) == 1 == size.terms[0][1]:
        return size.terms[0][0][0]
    return None


def symbols_of(*sizes: Dim) -> frozenset[Symbol]:
    return frozenset().union(*[size.symbols for size in sizes if isinstance(size, Formula)])


def atoms_within(size: Dim, is_wanted: Callable[[Atom], bool]) -> list[Atom]:
    """The wanted atoms at any depth, each after those that it is made of. Formulas nest too deep for recursion."""
    found: set[Atom] = set()
    waiting = list(_atoms(size))
    while waiting:
        atom = waiting.pop()
        if atom not in found and is_wanted(atom):
            found.add(atom)
            for argument in atom.arguments:
                waiting += _atoms(argument)
    return sorted(found, key=_serial)


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)  # type: ignore[arg-type]


def bounds(size: Dim) -> tuple[int, int]:
    """A least and a greatest value, not always tight."""
    return size.bounds if isinstance(size, Formula) else (int(size), int(size))


@_remembered
def is_at_most(a: Dim, b: Dim, effort: int = 3) -> bool:
    """Whether a <= b can be proved. False means only that it cannot."""
    gap = b - a
    low, high = bounds(gap)
    if low >= 0 or high < 0 or not effort:
        return low >= 0
    for atoms, factor in reversed(terms_of(gap)):
        if len(atoms) != 1 or not atoms[0].arguments:
            continue
        atom, rest = atoms[0], gap - Formula(((atoms, factor),))
        if atom.operation in ("min", "max", "broadcast"):
            one_is_enough = atom.operation == ("max" if factor > 0 else "min")
            proofs = (is_at_most(0, rest + factor * argument, effort - 1) for argument in atom.arguments)
            return any(proofs) if one_is_enough else all(proofs)
        if atom.operation == "floor_divide" and isinstance(divisor := atom.arguments[1], int):
            worst = atom.arguments[0] - (divisor - 1 if factor > 0 else 0)
            return is_at_most(1 - divisor, rest * divisor + factor * worst, effort - 1)
    return False


def _exact_quotient(a: Dim, b: Formula) -> Dim | None:
    """Long division of polynomials, if it leaves no remainder."""
    quotient: Dim = 0
    lead_atoms, lead_factor = b.terms[0]
    while a != 0:
        atoms, factor = terms_of(a)[0]
        remaining = list(atoms)
        for atom in lead_atoms:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        if factor % lead_factor:
            return None
        step = _collect([(tuple(remaining), factor // lead_factor)])
        quotient, a = quotient + step, a - step * b
    return quotient


@_remembered
def floor_divide(a: Dim, b: Dim) -> Dim:
    """Where `b` is zero the result is unspecified; callers require that it is not."""
    if isinstance(b, Formula):
        if (quotient := _exact_quotient(a, b)) is not None:
            return quotient
        common = math.gcd(*(factor for _, factor in b.terms))
        if common > 1 and (quotient := _exact_quotient(a, b // common)) is not None:  # type: ignore[arg-type]
            return floor_divide(quotient, common)
        low, high = bounds(a)
        reach = max(-low, high)
        return _opaque("floor_divide", (a, b), 0 if low >= 0 <= bounds(b)[0] else -reach, reach)
    if b <= 0:
        return floor_divide(-a, -b) if b else 0
    whole = _collect((atoms, factor // b) for atoms, factor in terms_of(a) if not atoms or factor % b == 0)
    rest = a - whole * b
    if not isinstance(rest, Formula):
        return whole
    common = math.gcd(b, *(factor for atoms, factor in rest.terms if atoms))
    if common > 1:
        return whole + floor_divide(floor_divide(rest, common), b // common)
    for atoms, factor in rest.terms:  # (x // c + y) // b is (x + c * y) // (b * c), which keeps strided sizes flat
        if factor == 1 == len(atoms) and atoms[0].operation == "floor_divide":
            inner, divisor = atoms[0].arguments
            if isinstance(divisor, int) and divisor * b <= MAX_AXIS:
                return whole + floor_divide(inner + (rest - Formula(((atoms, 1),))) * divisor, divisor * b)
    low, high = bounds(rest)
    return whole + _opaque("floor_divide", (rest, b), low // b, high // b)


def ceiling_divide(a: Dim, b: Dim) -> Dim:
    """For a positive `b`."""
    return floor_divide(a + b - 1, b)


def _flatten(operation: str, sizes: Iterable[Dim]) -> list[Dim]:
    members: set[Dim] = set()
    for size in sizes:
        atom = sole_atom(size)
        members.update(atom.arguments if atom and atom.operation == operation else [size])
    return sorted(members, key=lambda size: [([-atom.serial for atom in atoms], n) for atoms, n in terms_of(size)])


@_remembered
def _extreme(operation: str, *sizes: Dim) -> Dim:
    pick, sign = (min, 1) if operation == "min" else (max, -1)
    kept: list[Dim] = []
    for size in _flatten(operation, sizes):
        if not any(is_at_most(sign * other, sign * size) for other in kept):
            kept = [*(other for other in kept if not is_at_most(sign * size, sign * other)), size]
    lows, highs = zip(*map(bounds, kept))
    return kept[0] if len(kept) == 1 else _opaque(operation, kept, pick(lows), pick(highs))


def minimum(*sizes: Dim) -> Dim:
    return _extreme("min", *sizes)


def maximum(*sizes: Dim) -> Dim:
    return _extreme("max", *sizes)


@_remembered
def broadcast(*sizes: Dim) -> Dim:
    """The size that these broadcast to, given that they do."""
    members = [size for size in _flatten("broadcast", sizes) if size != 1]
    for size in members:
        if bounds(size)[0] > 1 or size == 0:
            return size
    for size in members:  # nor can a multiple be 1, which lets upsampled feature maps keep their sizes
        if math.gcd(*(factor for _, factor in terms_of(size))) > 1:
            return size
    members = [size for size in members if not _is_capped_form(size, members)]
    if len(members) <= 1:
        return members[0] if members else 1
    lows, highs = zip(*map(bounds, members))
    return _opaque("broadcast", members, min(lows), max(highs))


def _is_capped_form(size: Dim, others: list[Dim]) -> bool:
    """Whether `size` is min(other, c), which is 1 if `other` is: position tables are sliced to a length that way."""
    atom = sole_atom(size)
    if not atom or atom.operation != "min":
        return False
    open_sizes = [argument for argument in atom.arguments if bounds(argument)[0] < 1]
    return len(open_sizes) == 1 and open_sizes[0] in others


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    low, high = bounds(condition)
    if if_true == if_false or low > 0 or high < 0:
        return if_true
    if low == high:
        return if_false
    if (if_true, if_false) == (1, 0) == (high, low) or (if_true, if_false) == (condition, 0):
        return condition
    lows, highs = zip(bounds(if_true), bounds(if_false))
    return _opaque("select", (condition, if_true, if_false), min(lows), max(highs))


def equal(a: Dim, b: Dim) -> Dim:
    return 1 if a == b else select(a - b, 0, 1)


@_remembered
def less(a: Dim, b: Dim) -> Dim:
    return 0 if is_at_most(b, a) else 1 if is_at_most(a + 1, b) else select(maximum(b - a, 0), 1, 0)


def at_most(a: Dim, b: Dim) -> Dim:
    return less(a, b + 1)


def either(a: Dim, b: Dim) -> Dim:
    return select(a, 1, b)


def both(a: Dim, b: Dim) -> Dim:
    return select(a, b, 0)


def _float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]


def float_bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _from_bits(bits: Dim) -> float:
    return struct.unpack("d", struct.pack("q", bits))[0]


def scale(size: Dim, factor: float) -> Dim:
    """floor(size * factor) for a size and a positive factor, worked out in float32 as exporters do."""
    numerator, denominator = _float32(factor).as_integer_ratio()
    if denominator == 1 or (numerator < 64 and denominator <= 64):
        return size * numerator // denominator
    low, high = (math.floor(_float32(_float32(min(end, LARGEST)) * _float32(factor))) for end in bounds(size))
    return _opaque("scale", (size, float_bits(factor)), low, high)


def _apply(operation: str, arguments: list[Dim]) -> Dim:
    if operation == "box":
        return arguments[0]
    if operation == "scale":
        return scale(arguments[0], _from_bits(arguments[1]))
    functions = {"floor_divide": floor_divide, "min": minimum, "max": maximum, "broadcast": broadcast, "select": select}
    return functions[operation](*arguments)  # type: ignore[operator]


def substitute(size: Dim, values: Mapping[Symbol, Dim], known: dict[Atom, Dim] | None = None) -> Dim:
    """`size` with symbols replaced. `known` remembers the atoms already done, across calls with the same values."""
    done = {} if known is None else known

    def changes(atom: Atom) -> bool:
        return atom not in done and any(symbol in values for symbol in atom.symbols)

    def substituted(part: Dim) -> Dim:
        total: Dim = 0
        for atoms, factor in terms_of(part):
            total += product(done[atom] if atom in done else Formula((((atom,), 1),)) for atom in atoms) * factor
        return total

    for atom in atoms_within(size, changes):
        if isinstance(atom, Symbol):
            done[atom] = values[atom]
        else:
            done[atom] = _apply(atom.operation, [substituted(argument) for argument in atom.arguments])
    return substituted(size)


def resolve(size: Dim) -> Dim:
    """`size` in terms of the symbols that unification has left."""
    if isinstance(size, Formula):
        for symbol in size.symbols:
            if symbol.replacement is not None:
                return _resolved(size, Symbol.epoch)
    return size


@_remembered
def _resolved(size: Formula, epoch: int) -> Dim:
    replaced = {symbol: resolve(symbol.replacement) for symbol in size.symbols if symbol.replacement is not None}
    return substitute(size, replaced)


@_remembered
def describe(size: Dim, levels: int = 6) -> str:
    """The formula in Python's notation. What lies deeper than `levels` is left out, since atoms can be shared."""
    text = ""
    for atoms, factor in terms_of(size):
        alone = len(atoms) == 1 == factor
        factors = [str(abs(factor))] * (abs(factor) != 1 or not atoms)
        factors += [_describe_atom(atom, levels, alone) for atom in atoms]
        text += (" - " if factor < 0 else " + ") + "*".join(factors)
    return ("-" if text.startswith(" - ") else "") + text[3:] or "0"


def _describe_atom(atom: Atom, levels: int, alone: bool) -> str:
    if isinstance(atom, Symbol):
        return atom.name
    if not levels:
        return "..."
    parts = [describe(argument, levels - 1) for argument in atom.arguments]
    if atom.operation == "box":
        return f"({parts[0]})"
    if atom.operation == "scale":
        return f"floor(({parts[0]})*{_from_bits(atom.arguments[1]):.8g})"
    if atom.operation != "floor_divide":
        return f"{atom.operation}({', '.join(parts)})"
    text = "//".join(part if part.isidentifier() or part.isdigit() else f"({part})" for part in parts)
    return text if alone else f"({text})"
