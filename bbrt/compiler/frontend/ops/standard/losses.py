"""Classification losses."""

from __future__ import annotations

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir.checks import require, same_shape
from bbrt.compiler.ir.elements import FLOATS, INT64, INTEGERS
from bbrt.compiler.ir.graph import Value
from bbrt.compiler.primitives.elementwise import cast, not_equal, where, widened
from bbrt.compiler.primitives.indexing import gather, take_along_axis
from bbrt.compiler.primitives.reductions import log_softmax, reduce_mean, reduce_sum
from bbrt.compiler.primitives.views import reshape


def _checked_scores(scores: Value) -> Value:
    require(scores.rank >= 2 and scores.element in FLOATS, "expected floats by batch and class, found {0}", scores)
    return widened(scores)


def _loss(log_probabilities: Value, labels: Value, weights: Value | None, reduction: str, ignored: int | None) -> Value:
    require(reduction in ("none", "sum", "mean"), "reduction must be none, sum or mean, not {0}", reduction)
    require(labels.element in INTEGERS, "labels must be integers, but are {0}", labels)
    batch, classes, *rest = log_probabilities.shape
    shape = same_shape(labels.shape, (batch, *rest), "the shapes of the labels and of one class's scores")
    labels = reshape(cast(labels, INT64), (batch, 1, *rest))
    counted = None if ignored is None else not_equal(labels, ignored)
    if counted:
        labels = where(counted, labels, 0)
    losses = -take_along_axis(log_probabilities, labels, axis=1)
    if weights:
        same_shape(weights.shape, [classes], "the shapes of the weights and of the classes")
        weights = gather(widened(weights), labels, axis=0)
        losses = losses * weights
    if counted:  # a selection and not a product, since an ignored score may be infinite
        losses = where(counted, losses, 0)
        weights = where(counted, weights, 0) if weights else cast(counted, losses.element)
    if reduction == "none":
        return reshape(losses, shape)
    axes = range(losses.rank)
    if reduction == "mean" and weights is None:
        return reshape(reduce_mean(losses, axes), ())
    total = reduce_sum(losses, axes)
    return reshape(total / reduce_sum(weights, axes) if reduction == "mean" and weights else total, ())


@operator
def NegativeLogLikelihoodLoss(
    x: Value, target: Value, weight: Value | None = None, *, reduction: str, ignore_index: int | None = None
) -> Value:
    return cast(_loss(_checked_scores(x), target, weight, reduction, ignore_index), x.element)


@operator
def SoftmaxCrossEntropyLoss(
    scores: Value, labels: Value, weights: Value | None = None, *, reduction: str, ignore_index: int | None = None
) -> list[Value]:
    log_probabilities = log_softmax(_checked_scores(scores), axis=1)
    loss = _loss(log_probabilities, labels, weights, reduction, ignore_index)
    return [cast(loss, scores.element), cast(log_probabilities, scores.element)]
