"""Linear models and support vector machines. Their weights and scores are float32, whatever the input's type."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, same_size
from bbrt.compiler.ir.constants import allocate, constant
from bbrt.compiler.ir.elements import FLOAT32, element_of
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast, less, where
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.products import dense
from bbrt.compiler.primitives.scores import DOMAIN, as_table, classified, code_of, either_list, transformed
from bbrt.compiler.primitives.views import concatenate
from bbrt.kernels.classical.svm import KERNEL_TYPES, PANEL


def _matrix(numbers: Sequence[float], rows: int, what: str) -> np.ndarray:
    fits = 0 < rows <= len(numbers) and len(numbers) % rows == 0
    require(fits, "its {0} {1} do not make {2} rows", len(numbers), what, rows)
    return np.array(numbers, np.float32).reshape(rows, -1)


def _features(x: Value, count: int) -> Value:
    x = as_table(x)
    same_size(x.shape[1], count, "the numbers of features in the input and in the model")
    return cast(x, FLOAT32)


def _linear(x: Value, coefficients: Sequence[float], intercepts: Sequence[float], targets: int) -> Value:
    weights = _matrix(coefficients, targets, "coefficients")
    require(len(intercepts) in (0, 1, targets), "it has {0} intercepts for {1} targets", len(intercepts), targets)
    bias = np.resize(np.array(intercepts, np.float32), targets)
    return dense(_features(x, weights.shape[1]), constant(weights.T), constant(bias))


@operator(domain=DOMAIN)
def LinearRegressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    return transformed(_linear(x, coefficients, intercepts, targets), post_transform)


@operator(domain=DOMAIN)
def LinearClassifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,  # it tells how the model was fitted; post_transform tells how to run it
    post_transform: str = "NONE",
) -> list[Value]:
    labels = either_list(classlabels_ints, classlabels_strings, "labels")
    targets = len(intercepts) or (1 if x.shape[-1:] == (len(coefficients),) else len(labels))
    scores = _linear(x, coefficients, intercepts, targets)
    if len(labels) > 1:
        return classified(scores, labels, post_transform)
    or_none = np.concatenate([np.full_like(labels, "" if classlabels_strings else 0), labels])
    return [classified(scores, or_none, "NONE")[0], transformed(scores, post_transform)]


def _decisions(
    x: Value,
    counts: Sequence[int],
    support_vectors: Sequence[float],
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_type: str,
    kernel_params: Sequence[float],
) -> Value:
    """One decision per pair of classes, which have `counts` support vectors; for one class, a regression."""
    require(min(counts) >= 0, "a count of support vectors is negative")
    vectors = _matrix(support_vectors, sum(counts), "numbers of support vectors")
    weights = _matrix(coefficients, max(len(counts) - 1, 1), "coefficients")
    require(weights.shape[1] == len(vectors), "it has {0} coefficients for {1} vectors", weights.size, len(vectors))
    pairs = max(len(counts) * (len(counts) - 1) // 2, 1)
    require(len(rho) == pairs, "it has {0} values of rho for {1} decisions", len(rho), pairs)
    require(len(kernel_params) in (0, 3), "kernel_params must be gamma, coef0 and degree")
    gamma, offset, degree = kernel_params or (0.0, 0.0, 0.0)
    degree = degree if kernel_type == "POLY" else 0.0
    require(0 <= degree < 2**31 and degree.is_integer(), "the degree must be a whole number, but is {0}", degree)
    panels = allocate((-(-len(vectors) // PANEL), vectors.shape[1], PANEL), np.float32)
    panel, lane = np.divmod(np.arange(len(vectors)), PANEL)
    panels[panel, :, lane] = vectors
    x = _features(x, vectors.shape[1])
    return kernel(
        "svm.decide",
        Type(FLOAT32, (x.shape[0], pairs)),
        rows=x,
        vectors=constant(panels),
        coefficients=constant(weights),
        starts=constant(np.cumsum([0, *counts])),
        rho=constant(rho, FLOAT32),
        kernel_type=code_of(kernel_type, KERNEL_TYPES, "kernel_type"),
        gamma=gamma,
        constant=offset,
        degree=int(degree),
    )


@operator(domain=DOMAIN)
def SVMRegressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float] = (0.0,),
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Value:
    if n_supports:
        y = _decisions(x, [n_supports], support_vectors, coefficients, rho, kernel_type, kernel_params)
    else:
        y = _linear(x, coefficients, rho, 1)
    return transformed(where(less(0, y), constant(1, FLOAT32), -1) if one_class else y, post_transform)


@operator(domain=DOMAIN)
def SVMClassifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float] = (0.0,),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> list[Value]:
    labels = either_list(classlabels_ints, classlabels_strings, "labels")
    if not any(vectors_per_class):
        return classified(_linear(x, coefficients, rho, len(labels)), labels, post_transform)
    require(len(vectors_per_class) == len(labels) > 1, "it needs two labels or more, and a count of vectors for each")
    scores = _decisions(x, vectors_per_class, support_vectors, coefficients, rho, kernel_type, kernel_params)
    rows = scores.shape[0]
    chosen = kernel("svm.vote", Type(element_of(labels.dtype), (rows,)), decisions=scores, labels=constant(labels))
    if prob_a or prob_b:
        require(len(prob_a) == len(prob_b) == len(rho), "prob_a and prob_b need one number per pair of classes")
        slopes, intercepts = constant(prob_a, FLOAT32), constant(prob_b, FLOAT32)
        result = Type(FLOAT32, (rows, len(labels)))
        scores = kernel("svm.couple", result, decisions=scores, slopes=slopes, intercepts=intercepts)
    elif len(labels) == 2:
        scores = concatenate(-scores, scores, axis=1)
    return [chosen, transformed(scores, post_transform)]
