"""The generation loop."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from bbrt.decoding.caches import PaddedRows, SeparateRows, TextCache
from bbrt.decoding.folders import configuration_of
from bbrt.decoding.ports import Ports
from bbrt.decoding.sampling import Sampler
from bbrt.errors import InputError
from bbrt.loading import load
from bbrt.loading.model import Model
from bbrt.runtime.options import whole_number


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


class Decoder:
    """Generates tokens from a language model. It serves one thread at a time.

    `source` is a folder from onnxruntime-genai's builder or from optimum, a `Model`, or anything that `load` takes.
    The options are those of `load`.
    """

    def __init__(self, source: Any, threads: int | None = None, **options: Any) -> None:
        found = configuration_of(source)
        if isinstance(source, Model) and (options or threads is not None):
            raise InputError("a Model has its options already; give them to load")
        self.model = source if isinstance(source, Model) else load(found.model, threads=threads, **options)
        self._ports = Ports(self.model, found.head_size)
        self.context_length = min(filter(None, (found.context_length, self._ports.rules.positions)), default=None)
        self._stop = found.stop
        self.reset()

    def reset(self) -> None:
        """Forgets the last text, and frees its cache."""
        self._cache = TextCache(self._ports)

    def generate(
        self,
        ids: Sequence[int] | Sequence[Sequence[int]] | np.ndarray,
        max_tokens: int = 64,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: int | Iterable[int] | None = None,
        seed: int | None = None,
    ) -> Iterator[Any]:
        """Yields the tokens that follow `ids`, until one of `stop`, which is not yielded.

        For a list of lists, each step yields a list, with None for the rows that have ended.
        """
        is_batch = _is_list(ids) and len(ids) > 0 and _is_list(ids[0])
        texts = [self._checked(row) for row in ids] if is_batch else [self._checked(ids)]
        count, sampler = whole_number("max_tokens", max_tokens, 0), Sampler(temperature, top_k, top_p, seed)
        steps = self._steps(texts, count, sampler, self._stops(self._stop if stop is None else stop))
        return steps if is_batch else (tokens[0] for tokens in steps)

    def _stops(self, stop: Any) -> set[int]:
        if stop is None:
            return set()
        return {whole_number("an id in stop", each, 0) for each in (stop if isinstance(stop, Iterable) else [stop])}

    def _checked(self, ids: Any) -> list[int]:
        if not _is_list(ids) or len(ids) == 0:
            raise InputError(f"a prompt must be a list of one or more token ids; found {ids!r:.60}")
        self._check_length(len(ids))
        size = self._ports.vocabulary_size or 2**31
        return [whole_number("a token id in this model's vocabulary", token, 0, size - 1) for token in ids]

    def _check_length(self, length: int) -> None:
        if self.context_length and length > self.context_length:
            raise InputError(f"a text of {length} tokens passes the model's context length of {self.context_length}")

    def _steps(
        self, texts: list[list[int]], count: int, sampler: Sampler, stops: set[int]
    ) -> Iterator[list[int | None]]:
        is_padded = len(texts) > 1 and self._ports.can_pad
        rows = PaddedRows(self._ports, self._cache) if is_padded else SeparateRows(self._ports, self._cache, len(texts))
        going = dict(enumerate(texts))
        for _ in range(count):
            self._check_length(max(map(len, going.values())))
            tokens = zip(going, map(sampler.choose, rows.logits_after(going)))
            going = {row: [*going[row], token] for row, token in tokens if token not in stops}
            if not going:
                return
            yield [going[row][-1] if row in going else None for row in range(len(texts))]
