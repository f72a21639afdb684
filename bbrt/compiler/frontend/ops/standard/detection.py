"""Pooling over regions of interest, and non-maximum suppression."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, require_choice, same_shape, same_size
from bbrt.compiler.ir.constants import constant, scalar_of
from bbrt.compiler.ir.elements import FLOAT32, INT32, INT64
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import cast, widened
from bbrt.compiler.primitives.kernels import kernel
from bbrt.compiler.primitives.reductions import reduce
from bbrt.compiler.primitives.sampling import aligned_regions, pooled_regions
from bbrt.compiler.primitives.sizes import size_of
from bbrt.compiler.primitives.views import channels_first, channels_last
from bbrt.reduction_kinds import Reduction


def _check_regions(x: Value, rois: Value, columns: int, bins: Sequence[int]) -> None:
    require(x.rank == 4 and rois.rank == 2, "expected images of rank 4 and rois of rank 2, found {0} and {1}", x, rois)
    same_size(rois.shape[1], columns, "the length of a region and what is needed")
    require(len(bins) == 2 and min(bins) > 0, "the output needs a positive height and width, found {0}", list(bins))


@operator
def RoiAlign(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "output_half_pixel",  # as before opset 16, whose schema has another default
) -> Value:
    require_choice("mode", mode, ("avg", "max"))
    require_choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel")
    )
    _check_regions(x, rois, 4, (output_height, output_width))
    same_shape(batch_indices.shape, rois.shape[:1], "the counts of batch_indices and rois")
    y = aligned_regions(
        channels_last(widened(x)),
        widened(rois),
        batch_indices,
        bins=(output_height, output_width),
        scale=spatial_scale,
        samples=max(sampling_ratio, 0),
        half_pixel=coordinate_transformation_mode == "half_pixel",
        takes_maximum=mode == "max",
    )
    return cast(channels_first(y), x.element)


@operator
def MaxRoiPool(x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Value:
    _check_regions(x, rois, 5, pooled_shape)
    y = pooled_regions(channels_last(widened(x)), widened(rois), bins=tuple(pooled_shape), scale=spatial_scale)
    return cast(channels_first(y), x.element)


def _setting(given: Value | None, default: float, element: int, name: str) -> Value:
    if given is None or given.size == 0:
        return constant(default, element)
    require(dims.equal(given.size, 1), "{0} must be one number, found {1}", name, given)
    return given


@operator
def NonMaxSuppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    require_choice("center_point_box", center_point_box, (0, 1))
    require(scores.rank == 3, "expected scores of rank 3, found {0}", scores)
    batch, count, _ = same_shape(
        boxes.shape, [scores.shape[0], scores.shape[2], 4], "boxes' shape and what scores need"
    )
    limit = _setting(max_output_boxes_per_class, 0, INT64, "max_output_boxes_per_class")
    overlap = _setting(iou_threshold, 0, FLOAT32, "iou_threshold")
    lowest = _setting(score_threshold, math.nan, FLOAT32, "score_threshold")
    capacity = count if scalar_of(limit) is None else dims.minimum(count, min(max(scalar_of(limit), 0), dims.MAX_AXIS))
    types = {
        "chosen": Type(INT32, [batch, scores.shape[1], capacity]),
        "counts": Type(INT64, [batch * scores.shape[1]]),
    }
    chosen, counts = kernel(
        "suppression.select",
        types,
        boxes=boxes,
        scores=scores,
        limit=limit,
        overlap=overlap,
        lowest=lowest,
        is_centered=center_point_box,
    )
    total = size_of(reduce(counts, kind=Reduction.SUM, axes=(0,)), low=0, high=dims.LARGEST >> 8)
    return kernel("suppression.list", Type(INT64, [total, 3]), chosen=chosen, counts=counts)
