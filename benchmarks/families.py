"""The operator families that `python -m benchmarks.kernels` times, each at a small, a large and an awkward size."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Sizes:
    axes: str  # one letter each; capitals are fixed in the graph, as channels are in real models, and the rest open
    small: tuple[int, ...]
    large: tuple[int, ...]
    awkward: tuple[int, ...]


@dataclass(frozen=True)
class Family:
    name: str
    body: str  # in ONNX's text syntax, as are the inputs and weights; it may use any of CONSTANTS
    inputs: str
    sizes: Sizes
    weights: str = ""  # seeded constants
    terms: str = ""  # multiply-adds per element of the first output, such as "9*C"; without it, bytes are counted
    selects: bool = False  # reads no more than it writes
    opset: int = 18


CONSTANTS: dict[str, ArrayLike] = {
    **{name: np.array([value]) for value, name in enumerate(["zero", "one", "two"])},
    "last": np.array([-1]),
    "end": np.array([2**31]),
    "second_axis": np.array(1),
    "image_axes": np.array([2, 3]),
    "border": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    "twice": np.array([1, 1, 2, 2], np.float32),
    "repeats": np.array([2, 2]),
    "five": np.array([5]),
    "exponent": np.float32(3),
    "low": np.float32(0),
    "high": np.float32(6),
    "step": np.float32(0.02),
    "zero_point": np.uint8(128),
}

ROWS = "float[m,N] x"
CUBE = "float[b,m,n] x"
IMAGE = "float[b,C,h,w] x"
SEQUENCE = "float[t,b,H] x"

MATRICES = Sizes("mN", (8, 64), (2048, 1024), (331, 77))
CUBES = Sizes("bmn", (2, 8, 32), (32, 256, 256), (7, 131, 37))
HEADS = Sizes("bHtD", (1, 12, 16, 32), (2, 12, 384, 64), (3, 5, 77, 40))
PRODUCTS = Sizes("mKN", (16, 64, 64), (512, 1024, 1024), (77, 391, 203))
FEW_ROWS = Sizes("mKN", (1, 128, 128), (1, 2048, 4096), (3, 771, 1003))
FEW_COLUMNS = Sizes("mKN", (64, 32, 1), (4096, 512, 8), (999, 77, 3))
IMAGES = Sizes("bChw", (1, 16, 14, 14), (2, 64, 112, 112), (3, 19, 37, 53))
CONVOLUTIONS = Sizes("bCMhw", (1, 16, 16, 14, 14), (1, 128, 128, 56, 56), (3, 19, 37, 29, 41))
RECURRENCES = Sizes("tbH", (8, 1, 64), (64, 16, 256), (37, 3, 75))
LOOKUPS = Sizes("mNk", (64, 32, 8), (16_384, 384, 2048), (1001, 7, 331))


def _product(name: str, inputs: str, sizes: Sizes, weights: str = "", terms: str = "K") -> Family:
    return Family(f"matmul_{name}", "y = MatMul(x, v)", inputs, sizes, weights, terms)


def _convolution(name: str, attributes: str, kernel: str, sizes: Sizes = CONVOLUTIONS, inputs: str = IMAGE) -> Family:
    outputs, *summed = kernel.split(",")
    weights = f"float[{kernel}] v, float[{outputs}] bias"
    return Family(f"conv_{name}", f"y = Conv<{attributes}>(x, v, bias)", inputs, sizes, weights, "*".join(summed))


def _on_rows(name: str, call: str, other_inputs: str = "", weights: str = "", opset: int = 18) -> Family:
    inputs = f"{ROWS}, {other_inputs}" if other_inputs else ROWS
    return Family(name, f"y = {call}", inputs, MATRICES, weights, opset=opset)


def _on_image(name: str, call: str, weights: str = "") -> Family:
    return Family(name, f"y = {call}", IMAGE, IMAGES, weights)


def _recurrent(operator: str, gates: int, attributes: str = "") -> Family:
    body = f"y = {operator}<hidden_size=$H{attributes}>(x, v, r, bias)"
    weights = f"float[1,{gates}*H,H] v, float[1,{gates}*H,H] r, float[1,{2 * gates}*H] bias"
    return Family(operator.lower(), body, SEQUENCE, RECURRENCES, weights, f"{2 * gates}*H")


def _attention(name: str, body: str, opset: int) -> Family:
    inputs = "float[b,H,t,D] q, float[b,H,t,D] k, float[b,H,t,D] v"
    return Family(name, body, inputs, HEADS, terms="2*t", opset=opset)


_SAME = "pads=[1,1,1,1]"
_SPELLED_OUT_ATTENTION = """
    keys = Transpose<perm=[0,1,3,2]>(k)  scores = MatMul(q, keys)  scaled = Mul(scores, step)
    shares = Softmax(scaled)  y = MatMul(shares, v)
"""

# In a body, $C stands for the size of the fixed axis C.
FAMILIES = {
    "products": [
        _product("constant", "float[m,K] x", PRODUCTS, "float[K,N] v"),
        _product("few_rows", "float[m,K] x", FEW_ROWS, "float[K,N] v", terms=""),
        _product("few_columns", "float[m,K] x", FEW_COLUMNS, "float[K,N] v"),
        _product("inputs", "float[m,k] x, float[k,n] v", replace(PRODUCTS, axes="mkn"), terms="k"),
        _product("batched", "float[b,H,t,D] x, float[b,H,D,t] v", HEADS, terms="D"),
        Family(
            "gemm_relu",
            "sums = Gemm<transB=1>(x, v, bias)  y = Relu(sums)",
            "float[m,K] x",
            PRODUCTS,
            "float[N,K] v, float[N] bias",
            "K",
        ),
        Family("matmul_integer", "y = MatMulInteger(x, v, zero_point)", "uint8[m,K] x", PRODUCTS, "int8[K,N] v", "K"),
        _attention("attention", "y = Attention(q, k, v)", opset=23),
        _attention("attention_causal", "y = Attention<is_causal=1>(q, k, v)", opset=23),
        _attention("attention_spelled_out", _SPELLED_OUT_ATTENTION, opset=18),
        _recurrent("LSTM", 4),
        _recurrent("GRU", 3, ", linear_before_reset=1"),
    ],
    "convolutions": [
        _convolution("3x3", _SAME, "M,C,3,3"),
        _convolution("1x1", "group=1", "M,C,1,1"),
        _convolution("strided", f"{_SAME}, strides=[2,2]", "M,C,3,3"),
        _convolution("dilated", "pads=[2,2,2,2], dilations=[2,2]", "M,C,3,3"),
        _convolution("depthwise_3x3", f"{_SAME}, group=$C", "C,1,3,3", IMAGES),
        _convolution("depthwise_5x5_strided", "pads=[2,2,2,2], strides=[2,2], group=$C", "C,1,5,5", IMAGES),
        _convolution(
            "grouped",
            f"{_SAME}, group=$G",
            "G*C,C,3,3",
            Sizes("bGChw", (1, 4, 8, 14, 14), (1, 32, 8, 56, 56), (3, 3, 7, 29, 41)),
            "float[b,G*C,h,w] x",
        ),
        _convolution(
            "first_layer",
            f"{_SAME}, strides=[2,2]",
            "M,C,K,K",
            Sizes("bCMKhw", (1, 1, 16, 3, 28, 28), (1, 3, 64, 7, 224, 224), (3, 3, 13, 3, 97, 131)),
        ),
        _convolution(
            "1d",
            "pads=[1,1]",
            "M,C,K",
            Sizes("bCMKt", (1, 64, 64, 3, 16), (1, 128, 128, 7, 4096), (3, 37, 51, 5, 333)),
            "float[b,C,t] x",
        ),
        Family(
            "conv_transpose_2d", "y = ConvTranspose<strides=[2,2]>(x, v)", IMAGE, CONVOLUTIONS, "float[C,M,2,2] v", "C"
        ),
        Family(
            "conv_transpose_1d",
            "y = ConvTranspose<strides=[8], pads=[4,4]>(x, v)",
            "float[b,C,t] x",
            Sizes("bCMt", (1, 32, 16, 16), (1, 256, 128, 512), (3, 37, 19, 77)),
            "float[C,M,16] v",
            "2*C",
        ),
    ],
    "reductions": [
        _on_image("pool_max", f"MaxPool<kernel_shape=[3,3], strides=[2,2], {_SAME}>(x)"),
        _on_image("pool_average", "AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)"),
        _on_image("pool_global", "GlobalAveragePool(x)"),
        *(
            Family(f"reduce_{operator.lower()}_{place}", f"y = Reduce{operator}(x, {axis})", CUBE, CUBES)
            for operator in ("Sum", "Max")
            for place, axis in (("first", "zero"), ("middle", "one"), ("last", "last"))
        ),
        _on_image("reduce_mean_image", "ReduceMean(x, image_axes)"),
        _on_rows("argmax_first", "ArgMax<axis=0>(x)"),
        _on_rows("argmax_last", "ArgMax<axis=-1>(x)"),
        _on_rows("softmax_last", "Softmax(x)"),
        Family("softmax_middle", "y = Softmax<axis=1>(x)", CUBE, CUBES),
        _on_rows("log_softmax", "LogSoftmax(x)"),
        _on_rows("layer_normalization", "LayerNormalization(x, v, bias)", weights="float[N] v, float[N] bias"),
        _on_image("instance_normalization", "InstanceNormalization(x, v, bias)", "float[C] v, float[C] bias"),
        _on_rows("cumsum", "CumSum(x, second_axis)"),
        Family("topk", "y, places = TopK(x, five)", ROWS, MATRICES),
    ],
    "elementwise": [
        *(
            _on_rows(name.lower(), f"{name}(x)")
            for name in ("Relu", "Exp", "Tanh", "Sigmoid", "Erf", "Sin", "Softplus")
        ),
        *(Family(name.lower(), f"size = Abs(x)  y = {name}(size)", ROWS, MATRICES) for name in ("Log", "Sqrt")),
        _on_rows("gelu", "Gelu(x)", opset=20),
        _on_rows("hard_swish", "HardSwish(x)"),
        _on_rows("clip", "Clip(x, low, high)"),
        _on_rows("pow", "Pow(x, exponent)"),
        _on_rows("add", "Add(x, v)", "float[m,N] v"),
        _on_rows("add_row", "Add(x, v)", "float[N] v"),
        _on_rows("div_column", "Div(x, v)", "float[m,1] v"),
        Family("mul_channel", "y = Mul(x, v)", f"{IMAGE}, float[b,C,1,1] v", IMAGES),
        _on_rows("less", "Less(x, v)", "float[m,N] v"),
        _on_rows("where", "Where(mask, x, v)", "bool[m,N] mask, float[m,N] v"),
        _on_rows("cast_to_int32", "Cast<to=6>(x)"),
        _on_rows("cast_to_float16", "Cast<to=10>(x)"),
        Family("cast_from_uint8", "y = Cast<to=1>(x)", "uint8[m,N] x", MATRICES),
        _on_rows("quantize", "QuantizeLinear(x, step, zero_point)"),
        Family("dequantize", "y = DequantizeLinear(x, step, zero_point)", "uint8[m,N] x", MATRICES),
    ],
    "movement": [
        _on_rows("transpose_matrix", "Transpose(x)"),
        _on_image("transpose_channels", "Transpose<perm=[0,2,3,1]>(x)"),
        Family("transpose_heads", "y = Transpose<perm=[0,2,1,3]>(x)", "float[b,t,H,D] x", HEADS),
        _on_rows("concat_first", "Concat<axis=0>(x, v)", "float[m,N] v"),
        _on_rows("concat_last", "Concat<axis=1>(x, v)", "float[m,N] v"),
        Family("split", "y, rest = Split<axis=1, num_outputs=2>(x)", ROWS, MATRICES),
        Family("slice", "y = Slice(x, two, last, last)", ROWS, MATRICES, selects=True),
        Family("slice_strided", "y = Slice(x, zero, end, last, two)", ROWS, MATRICES, selects=True),
        _on_rows("tile", "Tile(x, repeats)"),
        Family("gather_rows", "y = Gather(x, i)", f"{ROWS}, int64[k] i", LOOKUPS, selects=True),
        Family("gather_columns", "y = Gather<axis=1>(x, i)", "float[N,m] x, int64[k] i", LOOKUPS, selects=True),
        Family("gather_elements", "y = GatherElements(x, i)", f"{ROWS}, int64[k,N] i", LOOKUPS, selects=True),
        Family("scatter_nd", "y = ScatterND(x, i, v)", f"{ROWS}, int64[k,1] i, float[k,N] v", LOOKUPS),
        _on_image("pad_constant", "Pad(x, border)"),
        _on_image("pad_reflect", 'Pad<mode="reflect">(x, border)'),
        _on_image("resize_nearest", 'Resize<mode="nearest">(x, , twice)'),
        _on_image("resize_linear", 'Resize<mode="linear">(x, , twice)'),
    ],
}
