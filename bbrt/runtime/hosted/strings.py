"""Operators on strings, which arrive as object arrays of `str`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from bbrt.errors import RunError
from bbrt.runtime.regex import Regex

__all__ = ["CountGrams", "Find", "FullMatch", "Normalize", "Tokenize", "concatenate", "parse", "spell", "split"]

SPECIAL_FLOATS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def _each(function: Callable[[Any], Any], array: np.ndarray, dtype: Any) -> np.ndarray:
    return np.array([function(item) for item in array.flat], dtype).reshape(array.shape)


def _padded(rows: list[list[str]], shape: tuple[int, ...], padding: str) -> np.ndarray:
    width = max(map(len, rows), default=0)
    return np.array([row + [padding] * (width - len(row)) for row in rows], object).reshape(*shape, width)


def _spell_float(number: np.floating) -> str:
    text = np.format_float_positional(number, trim="-")
    return SPECIAL_FLOATS.get(text, text)


def spell(numbers: np.ndarray) -> tuple[np.ndarray]:
    """Floats take the fewest digits that read back as the same number."""
    return (_each(_spell_float if numbers.dtype.kind == "f" else lambda number: str(int(number)), numbers, object),)


def parse(strings: np.ndarray, *, dtype: str) -> tuple[np.ndarray]:
    """Integers drop their fraction, and are exact at any length."""
    limits = None if dtype == "float64" else np.iinfo(dtype)

    def read(text: str) -> float | int:
        try:
            if limits is None:
                return float(text)
            if limits.min - 1 < Decimal(text) < limits.max + 1:
                return int(Decimal(text))
        except (ValueError, InvalidOperation):
            pass
        raise RunError(f"{text!r} is not a number that {dtype} can hold")

    return (_each(read, strings, dtype),)


def concatenate(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray]:
    return (np.asarray(left + right, object),)


def split(strings: np.ndarray, *, delimiter: str, limit: int) -> tuple[np.ndarray, np.ndarray]:
    rows = [text.split(delimiter, limit) if delimiter else text.strip().split(None, limit) for text in strings.flat]
    return _padded(rows, strings.shape, ""), np.array([len(row) for row in rows], np.int64).reshape(strings.shape)


class Find:
    """Each string's position among distinct keys, or their number."""

    def __init__(self, keys: list[str]) -> None:
        self.positions = {key: position for position, key in enumerate(keys)}

    def __call__(self, strings: np.ndarray) -> tuple[np.ndarray]:
        return (_each(lambda text: self.positions.get(text, len(self.positions)), strings, np.int64),)


class FullMatch:
    def __init__(self, pattern: str) -> None:
        self.regex = Regex(pattern)

    def __call__(self, strings: np.ndarray) -> tuple[np.ndarray]:
        return (_each(self.regex.matches, strings, bool),)


class Normalize:
    def __init__(self, case: str, case_sensitive: bool, stopwords: list[str], dotted_i: bool) -> None:
        # Turkish and Azeri pair the dotted and the dotless i differently from every other language.
        lower, upper = ("I\u0130", "\u0131i") if dotted_i else ("", ""), ("i", "\u0130") if dotted_i else ("", "")
        to_lower, to_upper = str.maketrans(*lower), str.maketrans(*upper)
        changes: dict[str, Callable[[str], str]] = {
            "NONE": str,
            "LOWER": lambda text: text.translate(to_lower).lower(),
            "UPPER": lambda text: text.translate(to_upper).upper(),
        }
        self.change, self.fold = changes[case], changes["NONE" if case_sensitive else "LOWER"]
        self.stopwords = set(map(self.fold, stopwords))

    def __call__(self, strings: np.ndarray) -> tuple[np.ndarray]:
        kept = [self.change(text) for text in strings.flat if self.fold(text) not in self.stopwords]
        return (np.array(kept or [""] * bool(self.stopwords), object).reshape(*strings.shape[:-1], -1),)


class Tokenize:
    """Keeps what `expression` matches, or else cuts at each separator in turn. The separator "" cuts everywhere."""

    def __init__(self, expression: str, separators: list[str], shortest: int, mark: bool, padding: str) -> None:
        self.expression = Regex("(?s)." if separators == [""] else expression) if separators in ([], [""]) else None
        self.separators = [Regex(separator) for separator in separators]
        self.shortest, self.mark, self.padding = shortest, mark, padding

    def _cut(self, text: str, separator: Regex) -> Iterator[str]:
        start = 0
        for begin, end in separator.spans(text, 1):
            yield text[start:begin]
            start = end
        yield text[start:]

    def _tokens(self, text: str) -> list[str]:
        if self.expression:
            tokens = [text[begin:end] for begin, end in self.expression.spans(text, self.shortest)]
        else:
            tokens = [text]
            for separator in self.separators:
                tokens = [
                    part for token in tokens for part in self._cut(token, separator) if len(part) >= self.shortest
                ]
        return tokens

    def __call__(self, strings: np.ndarray) -> tuple[np.ndarray]:
        rows = [self._tokens(text) for text in strings.flat]
        if self.mark and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        return (_padded(rows, strings.shape, self.padding),)


class CountGrams:
    """Counts n-grams of strings or integers along the last axis. Each gram has its column and its weight."""

    def __init__(self, grams: list[list[Any]], columns: list[int], weights: list[float], width: int, skips: int,
                 at_most_once: bool) -> None:  # fmt: skip
        self.entries = {tuple(gram): entry for gram, entry in zip(grams, zip(columns, weights))}
        self.lengths = sorted(set(map(len, grams)))
        self.width, self.skips, self.at_most_once = width, skips, at_most_once

    def _grams(self, items: list[Any]) -> Iterator[tuple[Any, ...]]:
        for length in self.lengths:
            widest = 1 if length == 1 else min(self.skips + 1, (len(items) - 1) // (length - 1))
            for distance in range(1, widest + 1):
                yield from zip(*(items[place * distance :] for place in range(length)))

    def __call__(self, items: np.ndarray) -> tuple[np.ndarray]:
        result = np.zeros((*items.shape[:-1], self.width), np.float32)
        for row in np.ndindex(items.shape[:-1]):
            counts = Counter(filter(self.entries.__contains__, self._grams(items[row].tolist())))
            totals = result[row]
            for gram, count in counts.items():
                column, weight = self.entries[gram]
                totals[column] += weight if self.at_most_once else weight * count
        return (result,)
