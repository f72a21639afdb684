"""Seeded inputs that resemble what each kind of model sees in use."""

from collections.abc import Callable, Iterable

import numpy as np

Feed = dict[str, np.ndarray]
Feeds = Callable[[], list[Feed]]

SAMPLE_RATE = 16_000
TABLE_FEATURES = 30


def _generator() -> np.random.Generator:
    return np.random.default_rng(0)


def normal(count: int = 1, **shapes: tuple[int, ...]) -> Feeds:
    """Standard normal inputs, which is what normalised features and pixels look like to a model."""

    def make() -> list[Feed]:
        generator = _generator()
        return [
            {name: generator.standard_normal(shape, dtype=np.float32) for name, shape in shapes.items()}
            for _ in range(count)
        ]

    return make


def images(batch: int, height: int, width: int) -> Feeds:
    return normal(pixel_values=(batch, 3, height, width))


def table(rows: int) -> Feeds:
    # Several feeds, or the branch predictor would learn each tree's one path.
    return normal(count=max(4, 64 // rows), x=(rows, TABLE_FEATURES))


def _voice(samples: int) -> np.ndarray:
    """A 140 Hz tone with its harmonics over a little noise, within [-1, 1]."""
    harmonics = np.arange(1, 20)[:, None]
    tone = (np.sin(2 * np.pi * 140 * harmonics * np.arange(samples) / SAMPLE_RATE) / harmonics).sum(axis=0)
    return (0.2 * tone + 0.02 * _generator().standard_normal(samples)).astype(np.float32)[None]


def voice_activity() -> list[Feed]:
    state = 0.1 * _generator().standard_normal((2, 1, 128), dtype=np.float32)
    return [{"input": _voice(576), "state": state, "sr": np.array(SAMPLE_RATE, np.int64)}]


def wake_word_audio() -> list[Feed]:
    # openWakeWord passes 16-bit sample values as floats.
    return [{"input": np.round(_voice(1760) * 32767)}]


def file_bytes() -> list[Feed]:
    return [{"bytes": _generator().integers(32, 127, (1, 2048), dtype=np.int32)}]


def page(height: int, width: int) -> Feeds:
    """Lines of dark marks on a light ground. On plain noise a text detector's output is all but zero."""

    def make() -> list[Feed]:
        generator = _generator()
        ink = (generator.random((height // 3 + 1, width // 3 + 1)) < 0.4).repeat(3, axis=0).repeat(3, axis=1)
        in_line = (np.arange(height)[:, None] % 48 - 12) % 48 < 24
        grey = np.where(ink[:height, :width] & in_line, -0.8, 0.9)
        return [{"x": (grey + 0.03 * generator.standard_normal((1, 3, height, width))).astype(np.float32)}]

    return make


def tokens(batch: int, lengths: Iterable[int], *, mask: bool = True, types: bool = False) -> Feeds:
    """One feed per length, of word pieces from BERT's vocabulary between its start and end tokens."""

    def make() -> list[Feed]:
        generator = _generator()
        feeds = []
        for length in generator.permutation(list(lengths)):
            identifiers = generator.integers(1000, 30_000, (batch, length), dtype=np.int64)
            identifiers[:, 0], identifiers[:, -1] = 101, 102
            feed = {"input_ids": identifiers}
            if mask:
                feed["attention_mask"] = np.ones_like(identifiers)
            if types:
                feed["token_type_ids"] = np.zeros_like(identifiers)
            feeds.append(feed)
        return feeds

    return make


def phonemes() -> list[Feed]:
    identifiers = _generator().integers(14, 60, (1, 60), dtype=np.int64)
    # Zero noise scales make the speech repeatable, so that runtimes can be compared.
    scales = np.array([0, 1, 0], np.float32)
    return [{"input": identifiers, "input_lengths": np.array([60], np.int64), "scales": scales}]


def decoding(new_tokens: int, past_lengths: Iterable[int]) -> Feeds:
    """Steps of distilgpt2, one per length of its key/value cache."""

    def make() -> list[Feed]:
        generator = _generator()
        feeds = []
        for past in past_lengths:
            feed: Feed = {"input_ids": generator.integers(0, 50_000, (1, new_tokens), dtype=np.int64)}
            for name in cache_names("past"):
                feed[name] = 0.5 * generator.standard_normal((1, 12, past, 64), dtype=np.float32)
            feeds.append(feed)
        return feeds

    return make


def cache_names(prefix: str) -> list[str]:
    """The names of distilgpt2's key/value inputs ("past") or outputs ("present")."""
    return [f"{prefix}_{part}_{layer}" for layer in range(6) for part in ("key", "value")]
