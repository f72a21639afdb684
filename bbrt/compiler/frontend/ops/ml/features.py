"""The operators of ai.onnx.ml that prepare features, and those between maps and tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bbrt.compiler.frontend.lower import apply_operator
from bbrt.compiler.frontend.registry import operator
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.checks import require, require_choice, same_size
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.elements import FLOAT32, FLOAT64, FLOATS, INT64, OBJECT, STRING, element_of
from bbrt.compiler.ir.graph import Type, Value
from bbrt.compiler.primitives.elementwise import absolute, cast, equal, less, not_equal, sqrt, where
from bbrt.compiler.primitives.indexing import gather
from bbrt.compiler.primitives.kernels import host, kernel
from bbrt.compiler.primitives.objects import contained, unpack
from bbrt.compiler.primitives.scores import DOMAIN, as_table, code_of, either_list
from bbrt.compiler.primitives.sizes import size_of
from bbrt.compiler.primitives.strings import convert
from bbrt.compiler.primitives.views import concatenate, full, reshape, slice_axis, with_rank
from bbrt.program import ELEMENT_NAMES

LIST_TYPES = {"int64s": np.int64, "floats": np.float32, "strings": object, "tensor": None}


def _as_floats(x: Value) -> Value:
    return x if x.element == FLOAT32 else cast(x, FLOAT64)


def _per_feature(x: Value, numbers: Sequence[float], what: str) -> Value:
    if len(numbers) == 1:
        return constant(numbers[0], x.element)
    require(x.rank > 0, "expected a row or a table of rows, found {0}", x)
    same_size(x.shape[-1], len(numbers), f"the numbers of features and of {what}")
    return constant(numbers, x.element)


@operator(domain=DOMAIN)
def Scaler(x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Value:
    # Kept apart from the weights that follow: folding a large offset into them would cancel the data's digits.
    x = _as_floats(x)
    return cast((x - _per_feature(x, offset, "offsets")) * _per_feature(x, scale, "scales"), FLOAT32)


@operator(domain=DOMAIN)
def Binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return cast(less(threshold, _as_floats(x)), x.element)


@operator(domain=DOMAIN)
def Imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    floats = x.element in FLOATS
    imputed, replaced = (
        (imputed_value_floats, replaced_value_float) if floats else (imputed_value_int64s, replaced_value_int64)
    )
    require(len(imputed) > 0, "it has no imputed values for {0}", x)
    is_missing = not_equal(x, x) if np.isnan(replaced) else equal(x if floats else cast(x, INT64), replaced)
    return where(is_missing, _per_feature(x, imputed, "imputed values"), x)


@operator(domain=DOMAIN)
def Normalizer(x: Value, *, norm: str = "MAX") -> Value:
    require_choice("norm", norm, ("MAX", "L1", "L2"))
    rows = _as_floats(as_table(x))
    terms = rows if norm == "MAX" else absolute(rows) if norm == "L1" else rows * rows
    (total,) = apply_operator("ReduceMax" if norm == "MAX" else "ReduceSum", terms, constant([1], INT64))
    divisor = sqrt(total) if norm == "L2" else total
    return reshape(cast(rows / where(equal(divisor, 0), 1, divisor), FLOAT32), x.shape)


@operator(domain=DOMAIN)
def ArrayFeatureExtractor(x: Value, indices: Value) -> Value:
    require(x.rank > 0, "expected at least one axis, found {0}", x)
    x = with_rank(x, 2)
    return gather(x, reshape(indices, (indices.size,)), axis=x.rank - 1)


@operator(domain=DOMAIN)
def FeatureVectorizer(*inputs: Value, inputdimensions: Sequence[int]) -> Value:
    """Each input is cut, or padded with zeros, to its stated width."""
    valid = len(inputs) == len(inputdimensions) > 0 and None not in inputs and min(inputdimensions) >= 0
    require(valid, "inputdimensions {0} does not suit {1} inputs", inputdimensions, len(inputs))
    parts = []
    for x, width in zip(inputs, inputdimensions):
        rows, *others = with_rank(x, 2).shape
        kept = dims.minimum(dims.product(others), width)
        parts.append(cast(slice_axis(reshape(x, (rows, dims.product(others))), 1, 0, kept), FLOAT32))
        parts.append(full((rows, width - kept), 0, FLOAT32))
    joined = concatenate(*parts, axis=1)
    return reshape(joined, (joined.shape[0], sum(inputdimensions)))


def _look_up(x: Value, keys: np.ndarray, values: np.ndarray, default: Any) -> Value:
    """The value of each element's key. The last of equal keys counts, and any NaN matches a NaN."""
    require(len(keys) == len(values) > 0, "it has {0} keys and {1} values", len(keys), len(values))
    require((x.element == STRING) == (keys.dtype == object), "its keys do not have the type of {0}", x)
    keys, places = np.unique(keys[::-1], return_index=True)
    if x.element == STRING:
        positions = host("strings.Find", [x], Type(INT64, x.shape), keys=keys.tolist())
    else:
        element = FLOAT64 if x.element in FLOATS or keys.dtype.kind == "f" else INT64
        positions = kernel("lookup.position", Type(INT64, x.shape), x=cast(x, element), keys=constant(keys, element))
    table = np.concatenate([values[::-1][places], np.array([default], values.dtype)])
    return gather(constant(table), positions, axis=0)


def _take_list(attributes: dict[str, Any], prefix: str) -> np.ndarray:
    kinds = [kind for kind in LIST_TYPES if f"{prefix}_{kind}" in attributes]
    require(len(kinds) == 1, "it needs one list of {0}, and has {1}", prefix, len(kinds))
    return np.array(attributes.pop(f"{prefix}_{kinds[0]}"), LIST_TYPES[kinds[0]]).ravel()


@operator(domain=DOMAIN)
def LabelEncoder(
    x: Value,
    *,
    classes_strings: Sequence[str] = (),
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: np.ndarray | None = None,
    **lists: Any,
) -> Value:
    if classes_strings:
        keys, values = np.array(classes_strings, object), np.arange(len(classes_strings))
        keys, values = (keys, values) if x.element == STRING else (values, keys)
    else:
        keys, values = _take_list(lists, "keys"), _take_list(lists, "values")
    require(not lists, "it has unknown attributes: {0}", ", ".join(lists))
    if default_tensor is None:
        return _look_up(
            x, keys, values, {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
        )
    require((default_tensor.size, default_tensor.dtype) == (1, values.dtype), "default_tensor must be one value")
    return _look_up(x, keys, values, default_tensor.item())


@operator(domain=DOMAIN)
def CategoryMapper(
    x: Value,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_string: str = "_Unused",
    default_int64: int = -1,
) -> Value:
    strings, integers = np.array(cats_strings, object), np.array(cats_int64s, np.int64)
    if x.element == STRING:
        return _look_up(x, strings, integers, default_int64)
    return _look_up(x, integers, strings, default_string)


@operator(domain=DOMAIN)
def OneHotEncoder(
    x: Value, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Value:
    categories = either_list(cats_int64s, cats_strings, "categories")
    places = np.arange(len(categories), dtype=np.int32)
    found = _look_up(x if x.element == STRING else cast(x, INT64), categories, places, len(places))
    if not zeros:
        last = size_of(apply_operator("ReduceMax", found, keepdims=0)[0], -(2**31), len(places))
        require(dims.less(last, len(places)), "an element is none of the categories, and zeros is 0")
    return cast(equal(reshape(found, (*x.shape, 1)), constant(places)), FLOAT32)


@operator(domain=DOMAIN)
def ZipMap(x: Value, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()) -> Value:
    labels = either_list(classlabels_int64s, classlabels_strings, "labels")
    x = as_table(x)
    same_size(x.shape[1], len(labels), "the numbers of scores and of labels")
    container = ["sequence", ["map", element_of(labels.dtype), ["tensor", FLOAT32, []]]]
    return host("maps.zip_rows", [cast(x, FLOAT32)], Type(OBJECT, (), container), keys=labels.tolist())


@operator(domain=DOMAIN)
def DictVectorizer(x: Value, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()) -> Value:
    keys = either_list(int64_vocabulary, string_vocabulary, "a vocabulary")
    key, (_, element, _) = contained(x, "map")
    require((key == STRING) == (keys.dtype == object), "its vocabulary does not have the type of the map's keys")
    return host("maps.Vectorize", [x], Type(element, (1, len(keys))), keys=keys.tolist(), element=element)


@operator(domain=DOMAIN)
def CastMap(x: Value, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Value:
    result = code_of(cast_to, {"TO_FLOAT": FLOAT32, "TO_STRING": STRING, "TO_INT64": INT64}, "cast_to")
    key, (_, element, _) = contained(x, "map")
    require(key == INT64, "expected a map with int64 keys, found {0} keys", ELEMENT_NAMES[key])
    width = max_map if code_of(map_form, {"DENSE": 0, "SPARSE": 1}, "map_form") else None
    require(width is None or 0 < width <= dims.MAX_AXIS, "max_map cannot be {0}", max_map)
    row = host("maps.in_key_order", [x], Type(OBJECT, ()), element=element, width=width)
    return convert(unpack(row, element, [1, width]), result)
