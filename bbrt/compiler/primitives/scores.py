"""What classical models share: a table of rows going in, and labels and transformed scores coming out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt.compiler.ir.checks import require, require_choice
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32, INT64, STRING
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.views import with_rank

DOMAIN = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def code_of(name: str, choices: Sequence[str], what: str) -> int:
    require_choice(what, name, choices)
    return choices.index(name)


def as_table(x: Value) -> Value:
    require(x.rank in (1, 2), "expected one row or a table of rows, found {0}", x)
    return with_rank(x, 2)


def either_list(integers: Sequence[int], strings: Sequence[str], what: str) -> np.ndarray:
    require(bool(integers) != bool(strings), "it needs {0} as either integers or strings", what)
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def transformed(scores: Value, transform: str) -> Value:
    code = code_of(transform, TRANSFORMS, "post_transform")
    return kernel("scores.transform", [scores], scores.type, [code]) if code else scores


def classified(scores: Value, labels: np.ndarray, transform: str, total: float = 0.0) -> list[Value]:
    """The best label and the transformed scores. One score `s` for two labels stands for (total - s, s)."""
    rows, width = scores.shape
    fits = width == len(labels) or (width, len(labels)) == (1, 2)
    require(fits, "it has {0} scores for {1} labels", width, len(labels))
    types: Any = [Type(STRING if labels.dtype == object else INT64, (rows,)), Type(FLOAT32, (rows, len(labels)))]
    parameters = [code_of(transform, TRANSFORMS, "post_transform"), total]
    return kernel("scores.classify", [scores, constant(labels)], types, parameters)
