"""Einsum, as views, sums and matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import broadcast_shapes, require, same_size
from bbrt.compiler.ir.dims import Dim
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast, widened
from bbrt.compiler.primitives.products import matmul
from bbrt.compiler.primitives.reductions import reduce_sum
from bbrt.compiler.primitives.views import broadcast_to, reshape, slice_axis, transpose

TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
TYPICAL_SIZE = 64  # stands for an open size when choosing which pair to multiply first
CANDIDATES = 8  # operands among which that pair is sought


class Term(NamedTuple):
    value: Value
    labels: list[str]  # a letter for each axis; those under an ellipsis are "-1", "-2"... from its end

    def sizes(self, labels: Sequence[str]) -> list[Dim]:
        return [self.value.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def arranged(self, labels: Sequence[str]) -> Value:
        """Its axes in this order, with one of size 1 for each label that it lacks."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return reshape(transpose(self.value, order), self.sizes(labels))


def _labels(text: str, rank: int | None, hidden: int = 0) -> list[str]:
    """An ellipsis takes up what is left of `rank`, or in the output `hidden` axes."""
    match = TERM.fullmatch(text)
    require(match is not None, "{0} is not a term of an equation", repr(text))
    before, ellipsis, after = match.groups()  # type: ignore[union-attr]
    if rank is not None:
        hidden = rank - len(before + after)
        require(hidden == 0 or (hidden > 0 and bool(ellipsis)), "{0} does not describe rank {1}", repr(text), rank)
    return [*before, *(map(str, range(-hidden, 0)) if ellipsis else ()), *after]


def _diagonal(term: Term) -> Term:
    """Takes the diagonal wherever a label repeats."""
    value, labels = term
    while pair := next((p for p in itertools.combinations(range(len(labels)), 2) if labels[p[0]] == labels[p[1]]), ()):
        size = same_size(value.shape[pair[0]], value.shape[pair[1]], f"the sizes labelled {labels[pair[0]]}")
        others = [axis for axis in range(len(labels)) if axis not in pair]
        squares = reshape(transpose(value, [*others, *pair]), [*(value.shape[axis] for axis in others), size * size])
        value, labels = slice_axis(squares, -1, 0, size, size + 1), [labels[axis] for axis in (*others, pair[0])]
    return Term(value, labels)


def _summed(term: Term, needed: Collection[str]) -> Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    labels = [label for label in term.labels if label in needed]
    return Term(reshape(reduce_sum(term.value, axes), term.sizes(labels)), labels)


def _contract(a: Term, b: Term, needed: Collection[str]) -> Term:
    """The product of two terms, summed over the labels that are not needed later."""
    if a.value.is_fixed:  # weights are packed when they come second
        a, b = b, a
    a, b = _summed(a, {*needed, *b.labels}), _summed(b, {*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not inner:
        return Term(a.arranged(labels) * b.arranged(labels), labels)
    depths = broadcast_shapes(a.sizes(inner), b.sizes(inner))
    left = broadcast_to(a.arranged(batch + rows + inner), [*a.sizes(batch + rows), *depths])
    right = broadcast_to(b.arranged(batch + inner + columns), [*b.sizes(batch), *depths, *b.sizes(columns)])
    # A product with weights takes rows from any number of axes, so merging them could only cost a copy.
    row_sizes = a.sizes(rows) if rows and not batch and right.is_fixed else [dims.product(a.sizes(rows))]
    result = matmul(
        reshape(left, [*a.sizes(batch), *row_sizes, dims.product(depths)]),
        reshape(right, [*b.sizes(batch), dims.product(depths), dims.product(b.sizes(columns))]),
    )
    return Term(reshape(result, [*result.shape[: len(batch)], *a.sizes(rows), *b.sizes(columns)]), labels)


def _contract_best_pair(terms: list[Term], uses: Counter[str]) -> None:
    """Replaces the two terms whose product is smallest. `uses` counts the terms, and the output, that have a label."""

    def kept(pair: tuple[int, int]) -> dict[str, Dim]:
        sizes = [item for index in pair for item in zip(terms[index].labels, terms[index].value.shape)]
        own = Counter(label for label, _ in sizes)
        return {label: size for label, size in sizes if uses[label] > own[label]}

    def cost(pair: tuple[int, int]) -> int:
        return math.prod(size if isinstance(size, int) else TYPICAL_SIZE for size in kept(pair).values())

    first, second = min(itertools.combinations(range(min(len(terms), CANDIDATES)), 2), key=cost)
    result = _contract(terms[first], terms[second], kept((first, second)))
    uses.subtract(terms[first].labels + terms.pop(second).labels)
    uses.update(result.labels)
    terms[first] = result


@operator
def Einsum(first: Value, *others: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    operands, texts = (first, *others), left.split(",")
    require(len(texts) == len(operands), "{0} does not describe {1} inputs", repr(equation), len(operands))
    terms = [Term(widened(x), _labels(text, x.rank)) for x, text in zip(operands, texts)]
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = _labels(right, None, sum(not label.isalpha() for label in counts))
    valid = len(set(output)) == len(output) and set(output) <= set(counts)
    require(valid, "the output of {0} repeats a label, or has one that no input has", repr(equation))
    terms = [_diagonal(term) for term in terms]
    uses = Counter([*output, *(label for term in terms for label in term.labels)])
    while len(terms) > 1:
        _contract_best_pair(terms, uses)
    return cast(_summed(terms[0], output).arranged(output), first.element)
