"""The steps that random graphs grow by: what the optimiser rewrites, and near misses that it must leave alone.

To cover a new rewrite, add a `@step` that builds its pattern on `x` and varies whatever the rewrite must check.
"""

import contextlib
import math

import numpy as np
import onnx
from growing import FEEDS, Graph, Unsuitable

STEPS = []
LENGTHS = (1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17)
WIDTHS = (*LENGTHS, 3, 4, 8, 16, 24, 31, 32, 33, 48, 64, 67)  # around the sizes of vectors and panels


def step(weight):
    return lambda function: STEPS.extend([function] * weight) or function


def grow(random):
    """A random model, its feeds, and the outputs expected of each."""
    graph = Graph(random, random.choice([np.float32] * 9 + [np.float64]))
    while not graph.floats:
        with contextlib.suppress(Unsuitable):
            graph.add("Identity", graph.input(_first_shape(graph)))
    # A graph that keeps to a few kinds of step has long runs of them, which an even mixture hardly ever does.
    steps = [random.choice(STEPS) for _ in range(random.choice([3, 6, 30]))] + [activation, scale_or_shift, combine]
    if graph.floats[0].rank > 2 and graph.chance(0.6):
        steps += [convolve] * (len(steps) // 2) + [pad]
    for _ in range(random.randint(1, 20)):
        x = random.choice(graph.floats[::-1]) if graph.chance(0.2) else graph.floats[-1]
        with contextlib.suppress(Unsuitable):
            random.choice(steps)(graph, x)
    return graph.finish()


def _size(graph, sizes, open_chance=0.0):
    drawn = [0 if graph.chance(0.03) else graph.pick(*sizes) for _ in range(FEEDS if graph.chance(open_chance) else 1)]
    return drawn[0] if len(set(drawn)) == 1 else tuple(drawn)


def _first_shape(graph):
    rank = graph.pick(2, 1, 3, 3, 4, 4, 4, 4, 5, 0)
    if graph.chance(0.25):  # where a broadcast along the wrong axis is still valid
        return [_size(graph, (2, 3, 4, 5, 8), 0.3)] * rank
    wide = graph.pick(1, 1, rank - 1)
    lengths = {4: (*LENGTHS, 20, 29), 5: LENGTHS[:8]}.get(rank, WIDTHS)
    return [
        _size(graph, WIDTHS, 0.1) if axis == wide else _size(graph, lengths if axis or rank < 3 else (1, 1, 2, 3), 0.5)
        for axis in range(rank)
    ]


def _axis(graph, x):
    if not x.rank:
        raise Unsuitable
    return graph.pick(-1, *range(-x.rank, x.rank))


def _axes(graph, x):
    return list({axis % x.rank: axis for axis in (_axis(graph, x) for _ in range(graph.pick(1, 1, 2, 3)))}.values())


def _broadcasting(graph, x):
    """A shape that broadcasts with x: a scalar, one axis, any axes, or more than x has."""
    kind = graph.pick("scalar", "channels", "channels", "last", "last", "some", "all", "more")
    kept = {"scalar": [], "channels": [1], "last": [x.rank - 1], "all": range(x.rank)}.get(kind)
    shape = [size if (graph.chance(0.5) if kept is None else axis in kept) else 1 for axis, size in enumerate(x.shape)]
    if kind == "more":
        return [graph.pick(1, 2)] * graph.pick(0, 1) + [
            graph.pick(1, 3, (1, 2)) if size == 1 else 1 for size in x.shape
        ]
    while shape[:1] == [1] and graph.chance(0.6):
        shape.pop(0)
    return shape


def _partner(graph, x):
    """An earlier value of the same shape, or else a new one."""
    same = [each for each in graph.floats if each.shape == x.shape]
    return graph.pick(*same) if same and not graph.chance(0.2) else graph.weights(x.shape)


def _either_way(graph, operator, a, b):
    return graph.add(operator, *((b, a) if graph.chance(0.3) else (a, b)))


def _nearly(graph, number):
    return number * 1.25 if graph.chance(0.1) else number


def _divisor(graph, number):
    return graph.pick(*(each for each in range(1, max(number, 1) + 1) if number % each == 0))


@step(5)
def activation(graph, x):
    name = graph.pick(
        *("Relu", "Relu", "Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Exp", "Erf", "Softplus", "Softsign", "Elu"),
        *("LeakyRelu", "HardSigmoid", "HardSwish", "Gelu", "Mish", "Selu", "Sin", "Floor", "Sign", "Identity"),
    )
    graph.add(name, x)


@step(2)
def clip(graph, x):
    graph.add("Clip", x, graph.pick(0, -1, 0.5, None), graph.pick(6, 1, 0.25, None))


@step(1)
def power(graph, x):
    positive = graph.add("Add", graph.add("Abs", x), 0.5)
    if graph.chance(0.5):
        graph.add(graph.pick("Sqrt", "Log", "Reciprocal"), positive)
    else:
        graph.add("Pow", graph.pick(x, positive), graph.pick(2, 3, 1, 0, 0.5, -1, -0.5, 1.7))


@step(7)
def scale_or_shift(graph, x):
    name = graph.pick("Add", "Mul", "Add", "Mul", "Sub", "Div", "Max", "Min")
    shape = _broadcasting(graph, x)
    if graph.chance(0.2) and all(isinstance(size, int) for size in shape):
        other = graph.constant(np.full(shape, graph.pick(1, 0, -1, 2, 0.5)))
    else:
        other = graph.weights(shape, *((0.2, 1.5) if name == "Div" else ()))
    _either_way(graph, name, x, other)


@step(4)
def combine(graph, x):
    other = graph.pick(*graph.floats) if graph.chance(0.3) else _partner(graph, x)
    _either_way(graph, graph.pick("Add", "Add", "Mul", "Sub", "Max", "Mean", "Sum"), x, other)


@step(1)
def select(graph, x):
    condition = graph.add(
        graph.pick("Less", "GreaterOrEqual"), graph.weights(_broadcasting(graph, x)), graph.pick(0, x)
    )
    if graph.chance(0.3):
        graph.add("Mul", x, graph.add("Cast", condition, to=onnx.helper.np_dtype_to_tensor_dtype(graph.dtype)))
    else:
        graph.add("Where", condition, *graph.random.sample([x, graph.pick(0, _partner(graph, x))], 2))


@step(1)
def cast_and_back(graph, x):
    there = graph.add("Cast", x, to=getattr(onnx.TensorProto, graph.pick("DOUBLE", "INT32", "INT64", "BOOL", "FLOAT")))
    graph.add("CastLike", there, x)


@step(2)
def gated(graph, x):
    source, kind = _partner(graph, x) if graph.chance(0.1) else x, graph.pick("swish", "erf", "tanh", "hard")
    if kind == "swish":
        gate = graph.add("Sigmoid", source)
    elif kind == "hard":
        gate = graph.add("Clip", graph.add("Add", source, _nearly(graph, 3)), 0, _nearly(graph, 6))
    elif kind == "erf":
        gate = graph.add("Add", graph.add("Erf", graph.add("Div", source, _nearly(graph, math.sqrt(2)))), 1)
    else:
        cubic = graph.add("Add", x, graph.add("Mul", graph.add("Pow", source, 3), _nearly(graph, 0.044715)))
        gate = graph.add("Add", graph.add("Tanh", graph.add("Mul", cubic, math.sqrt(2 / math.pi))), _nearly(graph, 1))
    scale = graph.constant(np.full([1] * graph.pick(0, 0, 0, x.rank + 1), graph.pick(0.5, 1 / 6, 1)))
    _either_way(graph, "Mul", _either_way(graph, "Mul", x, gate), scale)


def _window(graph, x, transposed=False):
    """Attributes of a window over x. Half are the plain ones that have kernels of their own."""
    count = x.rank - 2
    if not 1 <= count <= 3:
        raise Unsuitable
    if graph.chance(0.5):
        size, stride = graph.pick(1, 3, 3, 5, 2), graph.pick(1, 1, 2)
        kernel, strides, dilations = [size] * count, [stride] * count, [1] * count
        pads = [graph.pick((size - 1) // 2, (size - 1) // 2, 0)] * 2 * count
    else:
        kernel, strides, dilations = (
            [graph.pick(*choices) for _ in range(count)] for choices in ((1, 2, 3, 4, 7), (1, 1, 2, 3), (1, 1, 1, 2))
        )
        pads = [graph.random.randrange(size) for size in kernel * 2]
    for axis, length in enumerate(x.shape[2:]):
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        padding, shortest = pads[axis] + pads[axis + count], np.min(length)
        if not shortest or (
            reach + (shortest - 1) * strides[axis] <= padding if transposed else reach > shortest + padding
        ):
            raise Unsuitable
    placing = {"pads": pads, "dilations": dilations}
    if not transposed and all(size >= stride for size, stride in zip(kernel, strides)) and graph.chance(0.15):
        placing = {"auto_pad": graph.pick("SAME_UPPER", "SAME_LOWER")}
    return {"kernel_shape": kernel, "strides": strides, **placing}


def _grouping(graph, x):
    """The number of groups, and each one's inputs and outputs."""
    if not (channels := x.size(1)):
        raise Unsuitable
    groups = graph.pick(1, 1, 1, channels, _divisor(graph, channels))
    return groups, channels // groups, graph.pick(channels, *WIDTHS) if groups == 1 else graph.pick(1, 1, 1, 2, 5, 16)


def _bias(graph, width):
    return graph.weights([width]) if graph.chance(0.6) else None


@step(8)
def convolve(graph, x):
    window, (groups, inputs, outputs) = _window(graph, x), _grouping(graph, x)
    shape = [groups * outputs, inputs, *window["kernel_shape"]]
    weights = graph.weights(shape, math.prod(shape[1:]) ** -0.5)
    graph.add("Conv", x, weights, _bias(graph, groups * outputs), group=groups, **window)


@step(2)
def convolve_transposed(graph, x):
    window, (groups, inputs, outputs) = _window(graph, x, transposed=True), _grouping(graph, x)
    weights = graph.weights([groups * inputs, outputs, *window["kernel_shape"]], inputs**-0.5)
    extra = [graph.random.randrange(stride) for stride in window["strides"]]
    graph.add("ConvTranspose", x, weights, _bias(graph, groups * outputs), group=groups, output_padding=extra, **window)


@step(3)
def pool(graph, x):
    window = _window(graph, x)
    if "pads" in window:
        window["ceil_mode"] = graph.pick(0, 0, 1)
        if max(window["dilations"]) > 1 and max(window["pads"]):
            raise Unsuitable  # a window could miss the input altogether, and ONNX gives that no value
    if graph.chance(0.5):
        graph.add("MaxPool", x, **window)
    else:
        graph.add("AveragePool", x, count_include_pad=graph.pick(0, 1), **window)


@step(1)
def squeeze_and_excite(graph, x):
    _window(graph, x)
    pooled = graph.add(graph.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    point = [1] * (x.rank - 2)
    mixed = graph.add("Conv", pooled, graph.weights([x.size(1), x.size(1), *point], 0.3), kernel_shape=point)
    _either_way(graph, "Mul", x, graph.add("HardSigmoid", mixed))


@step(4)
def pad(graph, x):
    mode = graph.pick("constant", "constant", "constant", "edge", "reflect", "wrap")
    axes = list(range(2, x.rank)) if x.rank > 2 and graph.chance(0.7) else _axes(graph, x)
    lowest = -1 if mode == "constant" and graph.chance(0.3) else 0
    amounts = [graph.pick(0, 1, 1, 2, lowest) for _ in axes * 2]
    if any(np.min(x.shape[axis]) < 3 for axis in axes) and (mode != "constant" or min(amounts) < 0):
        raise Unsuitable
    padded = graph.add("Pad", x, graph.integers(amounts), graph.pick(None, 0, 1.5, -2), graph.integers(axes), mode=mode)
    graph.pick(convolve, convolve, pool, activation)(graph, padded)


@step(1)
def resize(graph, x):
    _window(graph, x)
    if graph.chance(0.3):
        x = graph.add("Gather", x, graph.integers(range(x.size(1))[::-1]), axis=1)
    scales = [1, 1, *[graph.pick(2, 2, 4, 1, 0.5) for _ in x.shape[2:]]]
    mode, placing = graph.pick(("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "asymmetric"))
    scales = graph.constant(scales, np.float32)
    graph.add("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=placing, nearest_mode="floor")


def _matrix(graph, depth, width):
    return graph.weights([depth, width], max(np.max(depth), 1) ** -0.5)


@step(6)
def multiply_matrices(graph, x):
    if not x.rank:
        raise Unsuitable
    depth, width = x.shape[-1], _size(graph, WIDTHS, 0.05)
    kind = graph.pick("right", "right", "right", "square", "siblings", "left", "vector", "batched", "itself")
    if kind == "left":
        graph.add("MatMul", _matrix(graph, width, x.shape[-min(2, x.rank)]), x)
    elif kind == "vector":
        graph.add("MatMul", x, graph.weights([depth]))
    elif kind == "batched":
        graph.add("MatMul", x, graph.weights([*_broadcasting(graph, x)[:-2], depth, width]))
    elif kind == "itself" and x.rank > 1:
        graph.add("MatMul", x, _swap_last(graph, _partner(graph, x)))
    else:
        for _ in range(3 if kind == "siblings" else 1):
            graph.add("MatMul", x, _matrix(graph, depth, depth if kind == "square" else graph.pick(width, 5)))


@step(2)
def gemm(graph, x):
    x = graph.add("Flatten", x, axis=graph.random.randint(0, x.rank)) if x.rank != 2 else x
    flip_x, flip_weights, width = graph.pick(0, 0, 1), graph.pick(0, 1), graph.pick(*WIDTHS)
    rows, depth = x.shape[:: -1 if flip_x else 1]
    weights = _matrix(graph, *[depth, width][:: -1 if flip_weights else 1])
    bias = graph.weights(graph.pick([width], [], [1, width], [rows, 1], [rows, width])) if graph.chance(0.8) else None
    factors = {"alpha": graph.pick(1.0, 1.0, -0.5), "beta": graph.pick(1.0, 1.0, 2.0, 0.0)}
    graph.add("Gemm", x, weights, bias, transA=flip_x, transB=flip_weights, **factors)


def _swap_last(graph, x):
    return graph.add("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


@step(3)
def attend(graph, x):
    if x.rank < 2:
        raise Unsuitable
    if x.rank == 3 and graph.chance(0.6):
        heads = _divisor(graph, x.size(2))
        split = graph.add("Reshape", x, graph.integers([0, 0, heads, x.size(2) // heads]))
        x = graph.add("Transpose", split, perm=[0, 2, 1, 3])
    keys, values = _partner(graph, x), _partner(graph, x)
    if graph.chance(0.5):
        count = _size(graph, WIDTHS, 0.5)
        keys, values = (
            graph.weights([*(1 if graph.chance(0.2) else size for size in x.shape[:-2]), count, width])
            for width in (x.shape[-1], graph.pick(x.shape[-1], 5))
        )
    scores = graph.add("MatMul", graph.add("Mul", x, 0.3) if graph.chance(0.3) else x, _swap_last(graph, keys))
    for _ in range(graph.pick(1, 0, 2, 3)):
        kind = graph.pick("scale", "bias", "select", "cap")
        if kind == "scale":
            scores = graph.add(graph.pick("Mul", "Div"), scores, graph.pick(0.5, 4, -2))
        elif kind == "cap":
            scores = graph.add("Tanh", scores)
        elif kind == "bias":
            scores = _either_way(graph, "Add", scores, graph.weights(_broadcasting(graph, scores)))
        else:
            kept = graph.add("Less", graph.weights(_broadcasting(graph, scores)), 1)
            scores = graph.add("Where", kept, *graph.random.sample([scores, graph.pick(-math.inf, -20, 0)], 2))
    graph.add("MatMul", graph.add("Softmax", scores, axis=graph.pick(-1, -1, -1, -2)), values)


@step(4)
def normalize(graph, x):
    name, axis = graph.pick("Batch", "Batch", "Layer", "Layer", "Instance", "Group"), _axis(graph, x)
    if name == "Layer":
        shape = x.shape[axis:]
        if 0 in np.hstack(shape):
            raise Unsuitable
        bias = graph.weights(shape) if graph.chance(0.7) else None
        return graph.add("LayerNormalization", x, graph.weights(shape), bias, axis=axis, epsilon=graph.pick(1e-5, 0.1))
    channels = x.size(1)
    operands = [graph.weights([channels]) for _ in range(2)]
    if name == "Batch":
        operands += [graph.weights([channels]), graph.weights([channels], 0.1, 1)]
    elif x.rank < 3:
        raise Unsuitable
    attributes = {"num_groups": _divisor(graph, channels)} if name == "Group" else {}
    graph.add(f"{name}Normalization", x, *operands, epsilon=0.01, **attributes)


def _statistic(graph, operator, x, axes):
    """A reduction that usually keeps its axes, and is sometimes over others."""
    axes = _axes(graph, x) if graph.chance(0.1) else axes
    if any(0 in np.atleast_1d(x.shape[axis]) for axis in axes):
        raise Unsuitable
    return graph.add(operator, x, graph.integers(axes), keepdims=int(not graph.chance(0.25)))


@step(4)
def spell_normalization(graph, x):
    axes = _axes(graph, x)
    centred = graph.add("Sub", x, _statistic(graph, "ReduceMean", x, axes)) if graph.chance(0.7) else x
    squares = graph.add("Pow", centred, 2) if graph.chance(0.5) else graph.add("Mul", centred, centred)
    deviation = graph.add("Sqrt", graph.add("Add", _statistic(graph, "ReduceMean", squares, axes), 0.01))
    numerator = x if graph.chance(0.1) else centred
    if graph.chance(0.5):
        y = graph.add("Div", numerator, deviation)
    else:
        y = _either_way(graph, "Mul", numerator, graph.add("Reciprocal", deviation))
    for name in ("Mul", "Add")[: graph.pick(0, 1, 2)]:
        y = _either_way(graph, name, y, graph.weights(_broadcasting(graph, y)))


@step(2)
def softmax(graph, x):
    axis = _axis(graph, x)
    if graph.chance(0.6):
        return graph.add(graph.pick("Softmax", "LogSoftmax"), x, axis=axis)
    shifted = graph.add("Sub", x, _statistic(graph, "ReduceMax", x, [axis]))
    powers = graph.add("Exp", shifted)
    total = _statistic(graph, "ReduceSum", powers, [axis])
    graph.add(*(("Div", powers, total) if graph.chance(0.5) else ("Sub", shifted, graph.add("Log", total))))


@step(3)
def reduce(graph, x):
    name = graph.pick("Sum", "Sum", "Mean", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")
    terms = graph.add(*graph.pick(("Abs", x), ("Mul", x, x))) if graph.chance(0.2) else x
    reduced = graph.add(f"Reduce{name}", terms, graph.integers(_axes(graph, x)), keepdims=graph.pick(1, 0))
    if graph.chance(0.5):
        _either_way(graph, graph.pick("Sub", "Mul"), x, reduced)


@step(1)
def along_an_axis(graph, x):
    axis, name = _axis(graph, x), graph.pick("CumSum", "ArgMax", "TopK")
    if name == "CumSum":
        graph.add(name, x, graph.integers(axis), reverse=graph.pick(0, 1), exclusive=graph.pick(0, 1))
    elif np.min(x.shape[axis]) < 2:
        raise Unsuitable
    elif name == "TopK":
        graph.add(name, x, graph.integers([2]), axis=axis, largest=graph.pick(1, 0), outputs=2)
    else:
        graph.add("GatherElements", x, graph.add(name, x, axis=axis), axis=axis)


@step(4)
def transpose(graph, x):
    if x.rank:
        last, first = [0, *range(2, x.rank), 1][: x.rank], [0, x.rank - 1, *range(1, x.rank - 1)][: x.rank]
        graph.add("Transpose", x, perm=graph.pick(last, first, graph.random.sample(range(x.rank), x.rank)))


def _shape_of(graph, x, start, end):
    return graph.add("Shape", x, start=start, end=end)


@step(4)
def reshape(graph, x):
    axis, kind = (
        _axis(graph, x) % x.rank,
        graph.pick("merge", "merge", "split", "split", "unsqueeze", "squeeze", "like"),
    )
    if kind == "unsqueeze":
        return graph.add("Unsqueeze", x, graph.integers([graph.random.randint(0, x.rank)]))
    if kind == "squeeze":
        return graph.add("Squeeze", x, graph.integers([x.shape.index(1) if 1 in x.shape else axis]))
    if kind == "like":
        sizes = [[array.size for array in each.exact] for each in (x, *graph.floats)]
        other = graph.pick(x, *(each for each, size in zip(graph.floats, sizes[1:]) if size == sizes[0]))
        return graph.add("Reshape", x, graph.add("Shape", other), allowzero=1)
    if x.is_ever_empty:
        raise Unsuitable  # -1 could stand for any size
    middle, end = ([-1], axis + 2) if kind == "merge" else ([_divisor(graph, x.size(axis)), -1], axis + 1)
    parts = _shape_of(graph, x, 0, axis), graph.integers(middle), _shape_of(graph, x, end, x.rank)
    graph.add("Reshape", x, graph.add("Concat", *parts, axis=0))


@step(2)
def cut(graph, x):
    axes = _axes(graph, x)
    forwards = [(start, end, stride) for start in (0, 1, -3) for end in (2**62, -1, 5) for stride in (1, 1, 2)]
    starts, ends, strides = zip(*(graph.pick(*forwards, *[(-1, -(2**62), -1), (-1, 0, -2)] * 3) for _ in axes))
    graph.add("Slice", x, *map(graph.integers, (starts, ends, axes, strides)))


@step(1)
def split(graph, x):
    axis = _axis(graph, x)
    first = graph.pick(x.size(axis) // 2, graph.random.randint(0, x.size(axis)))
    a, b = graph.add("Split", x, graph.integers([first, x.size(axis) - first]), axis=axis, outputs=2)
    if graph.chance(0.5):
        graph.add("Mul", a, graph.add("Sigmoid", b))
    else:
        graph.add("Concat", graph.add("Neg", b), a, axis=axis)


@step(3)
def concatenate(graph, x):
    axis = 1 if x.rank > 2 and graph.chance(0.5) else _axis(graph, x)
    shape = x.shape
    shape[axis] = _size(graph, LENGTHS, 0.2)
    others = [_partner(graph, x) if graph.chance(0.7) else graph.weights(shape) for _ in range(graph.pick(1, 1, 2, 0))]
    graph.add("Concat", *graph.random.sample([x, *others], len(others) + 1), axis=axis)


@step(1)
def repeat(graph, x):
    if graph.chance(0.5):
        graph.add("Expand", x, graph.add("Shape", graph.weights(_broadcasting(graph, x))))
    elif x.rank:
        graph.add("Tile", x, graph.integers([graph.pick(1, 1, 2) for _ in x.shape]))


@step(2)
def gather(graph, x):
    axis = _axis(graph, x)
    if not (length := int(np.min(x.shape[axis]))):
        raise Unsuitable
    if graph.chance(0.6):
        shape = graph.pick((), (1,), (3,), (2, 2))
        indices = graph.pick(graph.numbers.integers(-length, length, shape), np.arange(0, length, 2))
        return graph.add("Gather", x, graph.integers(indices), axis=axis)
    classes, width = graph.add("ArgMax", x, axis=axis, keepdims=0), graph.pick(*WIDTHS)
    table = _matrix(graph, x.size(axis), width)
    if graph.chance(0.5):
        hot = graph.add("OneHot", classes, graph.integers(length), graph.constant([graph.pick(0, 0, -1), 1]))
        return graph.add("MatMul", hot, table)
    rows = graph.add("Gather", table, classes)
    if graph.chance(0.5):
        graph.add("MatMul", graph.add("Tanh", rows), _swap_last(graph, table))


@step(1)
def quantize(graph, x):
    dtype = graph.pick(np.uint8, np.int8)
    grid = graph.constant(graph.pick(0.05, 0.3)), graph.constant(graph.pick(0, 3, 120), dtype)
    rounded = graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, *grid), *grid)
    is_image, width = x.rank > 2 and graph.chance(0.6), graph.pick(*WIDTHS)
    window = _window(graph, x) if is_image else {}
    shape = [width, x.size(1), *window["kernel_shape"]] if is_image else [x.size(-1), width]
    scales = graph.constant(graph.numbers.uniform(0.001, 0.004, graph.pick((), (width,))))
    stored = graph.constant(graph.numbers.integers(-128, 128, shape), np.int8)
    weights = graph.add("DequantizeLinear", stored, scales, axis=int(not is_image))
    graph.add("Conv" if is_image else "MatMul", graph.pick(rounded, rounded, x), weights, **window)


@step(1)
def chain_quantized_layers(graph, x):
    """Products that can pass bytes on, with a residual. Powers of two keep every rounding exact."""

    def rounded(value):
        grid = graph.constant(0.125), graph.constant(graph.pick(0, 3, 120), dtype)
        return graph.add("DequantizeLinear", graph.add("QuantizeLinear", value, *grid), *grid)

    def layer(value):
        stored = graph.constant(graph.numbers.integers(-128, 128, (value.size(-1), width)), np.int8)
        return graph.add("MatMul", value, graph.add("DequantizeLinear", stored, graph.constant(2**-9)))

    if not x.rank:
        raise Unsuitable
    dtype, width = graph.pick(np.uint8, np.int8), graph.pick(4, 6, 20)
    first = rounded(layer(rounded(x)))
    layer(rounded(graph.add("Relu", graph.add("Add", first, rounded(layer(first))))))


@step(1)
def control_flow(graph, x):
    other = _partner(graph, x)
    value = ("float" if graph.dtype == np.float32 else "double") + (f"[{','.join('?' * x.rank)}]" if x.rank else "")
    if graph.chance(0.5):
        calls = graph.random.sample([f"Identity({x.name})", f"Relu({other.name})", f"Sub({x.name}, {other.name})"], 2)
        then, otherwise = (onnx.parser.parse_graph(f"arm () => ({value} r) {{ r = {call} }}") for call in calls)
        condition = graph.add("Less", graph.weights([]), 0)
        return graph.add("If", condition, captured=[x, other], then_branch=then, else_branch=otherwise)
    if x.is_ever_empty:
        raise Unsuitable  # the oracle for empty tensors joins a loop's scanned values instead of stacking them
    body = onnx.parser.parse_graph(
        f"""body (int64 trip, bool going, {value} old) => (bool on, {value} new, {value} seen) {{
            on = Identity(going) sum = Add(old, {other.name}) new = Tanh(sum)
            seen = {graph.pick("Identity(old)", "Neg(new)", "Identity(sum)")}
        }}"""
    )
    trips = graph.integers(graph.pick(1, 2, 5, 19))
    graph.add("Loop", trips, graph.constant(True, bool), x, captured=[other], body=body, outputs=2)


@step(2)
def change_size_in_a_loop(graph, x):
    """A carried value grows or keeps a window, and what follows may fix the size that it ends with."""
    if x.is_ever_empty or not x.rank:
        raise Unsuitable
    axis = graph.random.randrange(x.rank)
    value = ("float" if graph.dtype == np.float32 else "double") + f"[{','.join('?' * x.rank)}]"
    body = onnx.parser.parse_graph(
        f"""body (int64 trip, bool going, {value} old) => (bool on, {value} new)
        <int64[1] axis = {{{axis}}}, int64[1] start = {{{graph.pick(0, -2, -4, 1)}}}, int64[1] end = {{1000000}},
         int64 last = {{{graph.pick(1, 9)}}}> {{
            on = Less(trip, last) mean = ReduceMean(old, axis)
            longer = Concat<axis={axis}>({graph.pick("old, mean", "mean, old", f"old, {x.name}")})
            new = Slice(longer, start, end, axis)
        }}"""
    )
    condition = graph.pick(graph.constant(True, bool), None)
    y = graph.add("Loop", graph.integers(graph.pick(1, 2, 3)), condition, x, captured=[x], body=body)
    if graph.chance(0.7):
        graph.pick(multiply_matrices, concatenate, convolve)(graph, y)


@step(2)
def keep_few_positions(graph, x):
    """Row-wise work, of which one or two positions are read."""
    if x.rank < 2 or x.is_ever_empty:
        raise Unsuitable
    graph.pick(multiply_matrices, attend)(graph, x)
    graph.pick(activation, normalize, combine, reshape, transpose)(graph, graph.floats[-1])
    y = graph.floats[-1]
    if not y.rank or y.is_ever_empty:
        raise Unsuitable
    graph.add("Gather", y, graph.integers(graph.pick(0, -1, [0], [-1, 0])), axis=graph.random.randrange(y.rank))


@step(1)
def encode_padded_tokens(graph, x):
    """A layer of self-attention with a mask of its keys, and a pooling that may or may not hide the masked tokens."""
    if x.rank != 3 or x.is_ever_empty:
        raise Unsuitable
    kept = graph.add("Less", graph.add("ReduceMax", x, graph.integers([2])), 1)
    flags = graph.add("Cast", kept, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(graph.dtype)))
    rows = graph.add("MatMul", x, graph.constant(graph.numbers.normal(0, 0.1, (x.size(2), 8))))
    heads = graph.add("Transpose", graph.add("Reshape", rows, graph.integers([0, 0, 2, 4])), perm=[0, 2, 1, 3])
    bias = graph.add("Mul", graph.add("Sub", flags, 1), graph.pick(1e4, 1e30, 3))
    bias = graph.add("Reshape", bias, graph.integers([0, 1, 1, -1]))
    scores = graph.add("Add", graph.add("MatMul", heads, _swap_last(graph, heads)), bias)
    mixed = graph.add("Transpose", graph.add("MatMul", graph.add("Softmax", scores), heads), perm=[0, 2, 1, 3])
    y = graph.add("Add", graph.add("Reshape", mixed, graph.integers([0, 0, 8])), rows)
    graph.add("ReduceSum", graph.add(graph.pick("Mul", "Mul", "Add"), y, flags), graph.integers([1]))


@step(1)
def squeeze_whatever_is_one(graph, x):
    y = graph.add("Squeeze", x)
    if len({array.ndim for array in y.exact}) > 1:  # the other steps need one rank in all feeds
        graph.floats = [each for each in graph.floats if each is not y]
        graph.add("Flatten", y, axis=0)
