"""Choosing a token from logits."""

import math

import numpy as np

from bbrt.errors import InputError, RunError
from bbrt.runtime.options import whole_number

NUMBERS = (int, float, np.integer, np.floating)
COLDEST = 1e-37  # a lower temperature would be zero as a float32
BLOCK = 256  # tokens. A draw picks a block first, since a running sum over a whole vocabulary is slow.


def _drawn(weights: np.ndarray, random: "np.random.Generator") -> int:
    ends = weights.cumsum(dtype=np.float64)
    return int(ends.searchsorted(random.random() * ends[-1], side="right"))


def _keep_nucleus(weights: np.ndarray, share: float) -> None:
    """Zeroes all but the fewest weights that make up a share of the total."""
    total = float(weights.sum())
    # The lighter ones together cannot make up the rest, so they need not be sorted.
    heavy = np.sort(weights[weights >= (1 - share) * total / len(weights) / 2])[::-1]
    count = min(int(heavy.cumsum(dtype=np.float64).searchsorted(share * total)) + 1, len(heavy))
    weights *= weights >= heavy[count - 1]
    if count < len(heavy) and heavy[count] == heavy[count - 1]:
        ties = np.flatnonzero(weights == heavy[count])
        weights[ties[count - np.count_nonzero(heavy > heavy[count]) :]] = 0


class Sampler:
    """Applies the temperature, then `top_k`, then `top_p`, as transformers does."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if not isinstance(temperature, NUMBERS) or not 0 <= float(temperature) < math.inf:
            raise InputError(f"temperature must be a finite number from 0; found {temperature!r}")
        if top_p is not None and not (isinstance(top_p, NUMBERS) and 0 < float(top_p) <= 1):
            raise InputError(f"top_p must be over 0 and at most 1; found {top_p!r}")
        self._temperature, self._top_p = float(temperature), float(top_p or 1)
        self._top_k = None if top_k is None else whole_number("top_k", top_k, 1)
        seed = None if seed is None else whole_number("seed", seed, 0)
        self._random = np.random.default_rng(seed) if temperature else None

    def choose(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # which finds any NaN
        if not math.isfinite(logits[best]):
            raise RunError(f"the model gave {logits[best]} as the logit of token {best}")
        if self._random is None:
            return best
        tokens = None
        if self._top_k and self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            tokens = tokens[np.argsort(-logits[tokens], kind="stable")[: self._top_k]]
        with np.errstate(over="ignore", under="ignore"):
            scaled = ((logits if tokens is None else logits[tokens]) - logits[best]) / max(self._temperature, COLDEST)
            weights = np.exp(scaled, out=scaled)
        if self._top_p < 1:
            _keep_nucleus(weights, self._top_p)
        sums = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
        start = BLOCK * _drawn(sums, self._random)
        choice = start + _drawn(weights[start : start + BLOCK], self._random)
        return choice if tokens is None else int(tokens[choice])
