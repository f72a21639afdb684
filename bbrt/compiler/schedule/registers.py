"""Compiles formulas to the integer program that `bind` runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.dims import Atom, Dim, Symbol
from bbrt.errors import ModelError
from bbrt.runtime.arena import STEP_OPERATIONS

_FOLDED: dict[str, Callable[[int, int], int]] = {"add": operator.add, "multiply": operator.mul, "max": max}


class Registers:
    def __init__(self) -> None:
        self.values: list[int] = []
        self.steps: list[tuple[int, ...]] = []
        # By steps that have certainly run before this point, oldest first:
        self.computed: dict[Hashable, int] = {}
        self._lists: dict[tuple[Dim, ...], list[int]] = {}
        self._constants: dict[int, int] = {}
        self._fixed: set[int] = set()
        self._symbols: dict[Symbol, int] = {}

    def forget_after(self, count: int) -> None:
        """Keeps only the first results, on leaving an arm or a loop whose steps may not have run."""
        if len(self.computed) > count:
            self._lists.clear()
        while len(self.computed) > count:
            self.computed.popitem()

    def _new(self, value: int = 0) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def constant(self, value: int) -> int:
        if value not in self._constants:
            if not -dims.LARGEST - 1 <= value <= dims.LARGEST:
                raise ModelError(f"the size {value} does not fit 64 bits")
            self._constants[value] = self._new(value)
            self._fixed.add(self._constants[value])
        return self._constants[value]

    def symbol(self, symbol: Symbol) -> int:
        if symbol not in self._symbols:
            self._symbols[symbol] = self._new()
        return self._symbols[symbol]

    def apply(self, operation: str, a: int, b: int, c: int = 0) -> int:
        """The register that holds an operation's result on other registers."""
        if operation in _FOLDED:
            if a in self._fixed and b in self._fixed:
                return self.constant(_FOLDED[operation](self.values[a], self.values[b]))
            identity = self._constants.get(int(operation == "multiply")) if operation != "max" else None
            if identity in (a, b):
                return b if a == identity else a
        key = (operation, a, b, c)
        if key not in self.computed:
            self.computed[key] = self._new()
            self.steps.append((STEP_OPERATIONS[operation], self.computed[key], a, b, c))
        return self.computed[key]

    def combine(self, operation: str, registers: Sequence[int]) -> int:
        result = registers[0]
        for register in registers[1:]:
            result = self.apply(operation, result, register)
        return result

    def _of_atom(self, atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return self.symbol(atom)
        if atom not in self.computed:
            arguments = [self.of(argument) for argument in atom.arguments]
            if atom.operation == "select":
                self.computed[atom] = self.apply("select", *arguments)
            else:  # a box has one argument, and so takes no step
                self.computed[atom] = self.combine(atom.operation, arguments)
        return self.computed[atom]

    def of(self, size: Dim) -> int:
        if not isinstance(size, dims.Formula):
            return self.constant(int(size))
        register = self.computed.get(size)
        if register is None:
            for atom in dims.atoms_within(size, lambda atom: bool(atom.arguments) and atom not in self.computed):
                self._of_atom(atom)
            terms = [
                self.combine("multiply", [*map(self._of_atom, atoms), self.constant(factor)])
                for atoms, factor in size.terms
            ]
            register = self.computed[size] = self.combine("add", terms)
        return register

    def of_each(self, sizes: tuple[Dim, ...]) -> list[int]:
        """A model's operands have few distinct shapes, so each is looked up whole."""
        registers = self._lists.get(sizes)
        if registers is None:
            registers = self._lists[sizes] = [self.of(size) for size in sizes]
        return registers
