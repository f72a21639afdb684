"""Dynamic time warping."""

from __future__ import annotations

import numpy as np

__all__ = ["cheapest_path"]

MOVES = ((1, 1), (1, 0), (0, 1))  # in rows and columns


def _best_moves(costs: np.ndarray) -> np.ndarray:
    """The move by which each cell is reached. The cells of an antidiagonal are independent, so they go together."""
    height, width = costs.shape
    totals = np.full((height + 1, width + 1), np.inf, costs.dtype)
    totals[0, 0] = 0
    moves = np.empty(costs.shape, np.int8)
    for diagonal in range(height + width - 1):
        rows = np.arange(max(diagonal - width + 1, 0), min(diagonal + 1, height))
        columns = diagonal - rows
        corner, above, left = before = [totals[rows + 1 - down, columns + 1 - across] for down, across in MOVES]
        # Any tie goes to the left, as in Whisper.
        best = np.select([(corner < above) & (corner < left), (above < corner) & (above < left)], [0, 1], 2)
        moves[rows, columns] = best
        totals[rows + 1, columns + 1] = costs[rows, columns] + np.choose(best, before)
    moves[:, 0], moves[0] = 1, 2  # costs that are not finite must not lead the path out of the matrix
    return moves


def cheapest_path(costs: np.ndarray) -> tuple[np.ndarray, int]:
    """The rows and columns of a path from corner to corner, padded to the sum of the sizes, and its length."""
    with np.errstate(all="ignore"):
        moves = _best_moves(costs)
    row, column = costs.shape[0] - 1, costs.shape[1] - 1
    cells = [(row, column)]
    while row or column:
        down, across = MOVES[moves[row, column]]
        row, column = row - down, column - across
        cells.append((row, column))
    path = np.zeros((2, sum(costs.shape)), np.int32)
    path[:, : len(cells)] = np.transpose(cells[::-1])
    return path, len(cells)
