"""What classical models share: a table of rows going in, and labels and transformed scores coming out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from bbrt.compiler.ir.checks import require, require_choice
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32, INT64, STRING
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.views import with_rank
from bbrt.kernels.classical.scores import TRANSFORMS

DOMAIN = "ai.onnx.ml"


def code_of(name: str, choices: Mapping[str, int], what: str) -> int:
    require_choice(what, name, choices)
    return choices[name]


def as_table(x: Value) -> Value:
    require(x.rank in (1, 2), "expected one row or a table of rows, found {0}", x)
    return with_rank(x, 2)


def either_list(integers: Sequence[int], strings: Sequence[str], what: str) -> np.ndarray:
    require(bool(integers) != bool(strings), "it needs {0} as either integers or strings", what)
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def transformed(scores: Value, transform: str) -> Value:
    code = code_of(transform, TRANSFORMS, "post_transform")
    return scores if transform == "NONE" else kernel("scores.transform", scores.type, x=scores, transform=code)


def classified(scores: Value, labels: np.ndarray, transform: str, total: float = 0.0) -> list[Value]:
    """The best label and the transformed scores. One score `s` for two labels stands for (total - s, s)."""
    rows, width = scores.shape
    fits = width == len(labels) or (width, len(labels)) == (1, 2)
    require(fits, "it has {0} scores for {1} labels", width, len(labels))
    chosen = Type(STRING if labels.dtype == object else INT64, (rows,))
    results = {"chosen": chosen, "scores": Type(FLOAT32, (rows, len(labels)))}
    code = code_of(transform, TRANSFORMS, "post_transform")
    return kernel("scores.classify", results, scores=scores, labels=constant(labels), transform=code, total=total)
