"""Operators on maps, which are dicts of Python numbers or strings."""

from __future__ import annotations

from typing import Any

import numpy as np

from bbrt.errors import RunError
from bbrt.program import STRING, dtype_of
from bbrt.runtime.containers import Items

__all__ = ["Vectorize", "in_key_order", "zip_rows"]


def zip_rows(table: np.ndarray, *, keys: list[Any]) -> tuple[Items]:
    return (Items([dict(zip(keys, row)) for row in table.tolist()]),)


class Vectorize:
    """Keys outside the vocabulary are passed over, as the vectorizers that get converted to this do."""

    def __init__(self, keys: list[Any], element: int) -> None:
        self.columns: dict[Any, list[int]] = {}
        for column, key in enumerate(keys):
            self.columns.setdefault(key, []).append(column)
        self.blank = np.full((1, len(keys)), "" if element == STRING else 0, dtype_of(element))

    def __call__(self, entries: dict[Any, Any]) -> tuple[np.ndarray]:
        row = self.blank.copy()
        for key, value in entries.items():
            for column in self.columns.get(key, ()):
                row[0, column] = value
        return (row,)


def in_key_order(entries: dict[int, Any], *, element: int, width: int | None) -> tuple[np.ndarray]:
    """With a `width`, each key is its value's column."""
    if width is None:
        return (np.array([[entries[key] for key in sorted(entries)]], dtype_of(element)),)
    row = np.full((1, width), "0" if element == STRING else 0, dtype_of(element))
    for key, value in entries.items():
        if not 0 <= key < width:
            raise RunError(f"the key {key} is outside the range from 0 to {width - 1}")
        row[0, key] = value
    return (row,)
