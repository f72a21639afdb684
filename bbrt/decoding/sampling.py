"""Choosing a token from logits."""

import math

import numpy as np

from bbrt.errors import InputError, RunError
from bbrt.runtime.options import whole_number

NUMBERS = (int, float, np.integer, np.floating)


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
        # Scaled so that the best weighs 1, lighter tokens than this do not add up to what `top_p` leaves out.
        lightest = (1 - self._top_p) / len(logits)
        floor = float(logits[best]) + self._temperature * math.log(lightest) if lightest else -math.inf
        if self._top_k and self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            tokens = tokens[np.argsort(-logits[tokens], kind="stable")[: self._top_k]]
        else:
            tokens = np.arange(len(logits))
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits[tokens] - np.float64(logits[best])) / self._temperature)
        if self._top_p < 1:
            order = np.flatnonzero(logits[tokens] >= np.float64(floor))
            order = order[np.argsort(-weights[order])]
            order = order[: np.searchsorted(weights[order].cumsum(), self._top_p * weights.sum()) + 1]
            tokens, weights = tokens[order], weights[order]
        ends = weights.cumsum()
        return int(tokens[np.searchsorted(ends, self._random.random() * ends[-1], side="right")])
