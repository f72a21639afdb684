"""A model's state after some text, from which it gives the logits of the next token."""

import numpy as np

from bbrt.decoding.ports import BRANCH, IDS, LOGITS, Ports
from bbrt.errors import InputError

CHUNK = 512  # tokens of a prompt in one call: enough to hide the reading of the weights, and it bounds scratch memory
STEP_COST = 4  # a token alone reads all the weights, and so costs about as much as this many of a prompt


def _last_logits(results: dict[str, np.ndarray]) -> np.ndarray:
    logits = results[LOGITS]
    return np.asarray(logits[:, -1] if logits.ndim == 3 else logits, np.float32)


def _shared_length(a: list[int], b: list[int]) -> int:
    if a == b[: len(a)]:
        return len(a)
    return next((index for index, (x, y) in enumerate(zip(a, b)) if x != y), len(b))


class TextCache:
    """For one text at a time. It computes only what a text does not share with the one before."""

    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self.stream = ports.model.stream(ports.carry, ports.empty)
        self._text: list[int] = []
        self._is_ahead = False  # whether the stream may hold more than the text, as it may after Ctrl-C

    def logits_after(self, text: list[int]) -> np.ndarray:
        self._cut(self._reusable(text))
        while True:
            start = len(self._text)
            end = self._chunk_end(start, len(text))
            feed = self._ports.feed([text[start:end]], [start])
            self._is_ahead = True
            results = self.stream.run(feed, None if end == len(text) else [])
            self._text += text[start:end]
            self._is_ahead = False
            if end == len(text):
                return _last_logits(results)[0]

    def _reusable(self, text: list[int]) -> int:
        length, switch = min(_shared_length(self._text, text), len(text) - 1), self._ports.rules.switch
        if switch and (len(text) > switch) != (len(self._text) > switch):
            return 0
        if BRANCH in self._ports.inputs and (len(text) - 1 - length) * STEP_COST > len(text):
            return 0
        return length

    def _cut(self, length: int) -> None:
        if length == len(self._text) and not self._is_ahead:
            return
        self._is_ahead = True
        del self._text[length:]
        try:
            self.stream.truncate(length)
        except InputError:
            self._text.clear()
            self.stream.reset()
        self._is_ahead = False

    def _chunk_end(self, start: int, length: int) -> int:
        """The last token goes alone, so that the others need no logits, nor most of the last layer."""
        switch = self._ports.rules.switch
        # A merged decoder's arm with a past may have been traced for one token, and so without a causal mask.
        if self._ports.inputs[IDS].shape[-1] == 1 or (start and BRANCH in self._ports.inputs):
            return start + 1
        if switch and start <= switch < length:
            return switch + 1  # the model picks its tables by the length that it is shown
        end = length - 1 if BRANCH in self._ports.inputs else min(start + CHUNK, length - 1)
        return max(end, start + 1)


class SeparateRows:
    """Runs each text of a batch by itself."""

    def __init__(self, ports: Ports, first: TextCache, count: int) -> None:
        self._caches = [first, *(TextCache(ports) for _ in range(count - 1))]

    def logits_after(self, texts: dict[int, list[int]]) -> list[np.ndarray]:
        return [self._caches[row].logits_after(text) for row, text in texts.items()]


class PaddedRows:
    """Runs each prompt by itself, so that no layer ever sees padding, and then all the rows together."""

    def __init__(self, ports: Ports, prompts: TextCache) -> None:
        self._ports, self._prompts = ports, prompts
        self._stream = ports.model.stream(ports.carry)
        self._rows: list[int] = []  # that the stream holds

    def logits_after(self, texts: dict[int, list[int]]) -> list[np.ndarray]:
        """After the first call, each text is one token longer than it was, or is left out."""
        if not self._rows:
            logits, states = [], {}
            for row, text in texts.items():
                logits.append(self._prompts.logits_after(text))
                states[row] = self._prompts.stream.state
            self._hold(states)
            return logits
        if len(texts) < len(self._rows):
            whole = self._stream.state
            self._hold({row: self._row_of(whole, row, len(text) - 1) for row, text in texts.items()})
        feed = self._ports.feed([text[-1:] for text in texts.values()], [len(text) - 1 for text in texts.values()])
        return list(_last_logits(self._stream.run(feed)))

    def _tokens(self, name: str, length: int) -> tuple[slice, ...]:
        """Where a row's tokens are in a padded cache. State of a fixed size has no padding."""
        tokens = slice(length) if self._ports.rules.pads_at_end else slice(-length, None)
        return tuple(slice(None) if size else tokens for size in self._ports.empty[name].shape)

    def _row_of(self, whole: dict[str, np.ndarray], row: int, length: int) -> dict[str, np.ndarray]:
        index = self._rows.index(row)
        return {name: cache[index : index + 1][self._tokens(name, length)] for name, cache in whole.items()}

    def _hold(self, states: dict[int, dict[str, np.ndarray]]) -> None:
        joined = {}
        for name in self._ports.empty:
            rows = [state.pop(name) for state in states.values()]
            shape = np.max([row.shape for row in rows], axis=0)
            gaps = [[(0, n) if self._ports.rules.pads_at_end else (n, 0) for n in shape - row.shape] for row in rows]
            joined[name] = np.concatenate(list(map(np.pad, rows, gaps)))
        self._stream.reset(joined)
        self._rows = list(states)
