"""Operators on strings. All are host instructions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import broadcast_shapes, require, require_choice, same_size
from bbrt.compiler.ir.elements import BOOL, FLOAT32, INT64, OBJECT, STRING
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.kernels import host
from bbrt.compiler.primitives.objects import fetch, unpack
from bbrt.compiler.primitives.scores import either_list
from bbrt.runtime.regex import Regex


def _require_strings(x: Value, ranks: Sequence[int] = ()) -> None:
    require(x.element == STRING, "expected strings, found {0}", x)
    require(not ranks or x.rank in ranks, "expected one of the ranks {0}, found {1}", list(ranks), x)


@operator
def StringConcat(left: Value, right: Value) -> Value:
    _require_strings(left)
    return host("strings.concatenate", [left, right], Type(STRING, broadcast_shapes(left.shape, right.shape)))


@operator
def StringSplit(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> list[Value]:
    _require_strings(x)
    types = [Type(OBJECT, ()), Type(INT64, x.shape)]
    parts, counts = host("strings.split", [x], types, delimiter=delimiter, limit=maxsplit)
    return [unpack(parts, STRING, [*x.shape, None]), counts]


@operator
def StringNormalizer(
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Value:
    _require_strings(x, (1, 2))
    same_size(dims.product(x.shape[:-1]), 1, "the number of rows and 1")
    require_choice("case_change_action", case_change_action, ("NONE", "LOWER", "UPPER"))
    keywords = {"case": case_change_action, "case_sensitive": bool(is_case_sensitive), "stopwords": list(stopwords)}
    dotted_i = locale.replace("-", "_").partition("_")[0] in ("tr", "az")
    sizes = [*x.shape[:-1], None if stopwords else x.shape[-1]]
    return fetch("strings.Normalize", [x], ["tensor", STRING, sizes], **keywords, dotted_i=dotted_i)


@operator
def RegexFullMatch(x: Value, *, pattern: str = "") -> Value:
    _require_strings(x)
    Regex(pattern)  # a bad pattern is an error in the model
    return host("strings.FullMatch", [x], Type(BOOL, x.shape), pattern=pattern)


@operator(domain="com.microsoft")
def Tokenizer(
    x: Value, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> Value:
    _require_strings(x, (1, 2))
    require(bool(separators) != bool(tokenexp), "it needs either separators or tokenexp")
    require(mincharnum == 1 or (mincharnum > 1 and separators != [""]), "mincharnum cannot be {0}", mincharnum)
    for pattern in (tokenexp, *separators):
        Regex(pattern)
    keywords = {"expression": tokenexp, "separators": list(separators), "shortest": mincharnum, "padding": pad_value}
    return fetch("strings.Tokenize", [x], ["tensor", STRING, [*x.shape, None]], **keywords, mark=bool(mark))


def _grams(pool: list[Any], starts: Sequence[int]) -> list[list[Any]]:
    grams = []
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)]), 1):
        require(0 <= start <= end <= len(pool) and (end - start) % length == 0, "ngram_counts does not suit the pool")
        grams += [pool[place : place + length] for place in range(start, end, length)]
    return grams


@operator
def TfIdfVectorizer(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    require_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    require(x.rank in (1, 2) and (x.element == STRING) == bool(pool_strings), "its pool does not suit {0}", x)
    require(0 < min_gram_length <= max_gram_length and max_skip_count >= 0, "its lengths or skips are out of range")
    grams = _grams(either_list(pool_int64s, pool_strings, "a pool").tolist(), ngram_counts)
    valid = len(ngram_indexes) == len(grams) > 0 and len(weights) in (0, len(grams))
    require(valid, "it has {0} indexes and {1} weights for {2} grams", len(ngram_indexes), len(weights), len(grams))
    require(min(ngram_indexes) >= 0 and max(ngram_indexes) < dims.MAX_AXIS, "an index is out of range")
    kept = [place for place, gram in enumerate(grams) if min_gram_length <= len(gram) <= max_gram_length]
    width = max(ngram_indexes) + 1
    return host(
        "strings.CountGrams",
        [x],
        Type(FLOAT32, (*x.shape[:-1], width)),
        grams=[grams[place] for place in kept],
        columns=[ngram_indexes[place] for place in kept],
        weights=[weights[place] if weights and mode != "TF" else 1.0 for place in kept],
        width=width,
        skips=max_skip_count,
        at_most_once=mode == "IDF",
    )
