import ml_dtypes
import numpy as np
import pytest
from guarded import run_guarded

from bbrt.compiler.primitives.epilogue_steps import Activation
from bbrt.errors import RunError

SIZES = [
    (1, 1, 1),
    (1, 70, 130),
    (2, 3, 17),
    (3, 64, 64),
    (5, 33, 47),
    (7, 0, 5),
    (0, 4, 4),
    (13, 1301, 70),
    (200, 9, 3),
]
NO_ADDEND = np.float32(0)


def padded(array, axis, multiple):
    return np.pad(array, [(0, -size % multiple * (index == axis)) for index, size in enumerate(array.shape)])


def words(x, per_word):
    return np.ascontiguousarray(padded(x, 1, per_word)).view(np.uint32)


def panels(columns):
    """From [column, ...] to [panel, ..., 16]."""
    columns = padded(columns, 0, 16)
    return np.moveaxis(columns.reshape(len(columns) // 16, 16, *columns.shape[1:]), 1, -1).copy()


def product(kernel, like, x, weights, bias, addend=NO_ADDEND, low=-np.inf, **own):
    return run_guarded(
        kernel, like, x=x, weights=weights, bias=padded(bias, 0, 16), addend=addend, activation=Activation(low), **own
    )


def multiply_bytes(x, weights, starts, scales, bias, dtype, small=False, low=-np.inf):
    like, inputs = np.empty((len(x), len(bias)), dtype), (words(x, 4), panels(words(weights.T, 4)), bias)
    columns = dict(starts=padded(starts, 0, 16), scales=padded(scales, 0, 16))
    return product("low_precision.dense_bytes", like, *inputs, **columns, low=low, small=small)


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_bytes_give_exact_sums_and_rescale_them(rows, depth, columns, small):
    random = np.random.default_rng(depth)
    x = random.choice(np.uint8([0, 1, 77, 200, 255, 255]), (rows, depth))
    weights = random.choice(np.int8([-64, -64, -3, 64, 64] if small else [-128, -128, 5, 127, 127]), (depth, columns))
    starts = random.integers(-9999, 9999, columns, np.int32)
    scales, bias = random.normal(size=(2, columns)).astype(np.float32)
    sums = x.astype(np.int64) @ weights + starts
    np.testing.assert_array_equal(multiply_bytes(x, weights, starts, scales, bias, np.int32, small), sums)
    scaled = multiply_bytes(x, weights, starts, scales, bias, np.float32, small, low=0.0)
    np.testing.assert_allclose(scaled, np.maximum(sums * scales + bias, 0), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_bfloats_are_summed_in_float32(rows, depth, columns):
    random = np.random.default_rng(depth)
    x, weights = (random.normal(size=(size, depth)).astype(ml_dtypes.bfloat16) for size in (rows, columns))
    bias, addend = (
        random.normal(size=columns).astype(np.float32),
        random.normal(size=(rows, columns)).astype(np.float32),
    )
    y = product("low_precision.dense_bfloats", addend, words(x, 2), panels(words(weights, 2)), bias, addend)
    np.testing.assert_allclose(y, x.astype(float) @ weights.astype(float).T + bias + addend, atol=1e-6 + 2e-7 * depth)


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (3, 64), (2, 17), (0, 5), (4, 0), (3, 9001), (700, 36)])
@pytest.mark.parametrize("gap", [0, 3])
def test_rows_become_words(shape, gap):
    random = np.random.default_rng(0)
    wider = (shape[0], shape[1] + gap)
    x = (random.integers(-700, 700, wider) / 8).astype(np.float32)[:, : shape[1]]
    levels = np.clip(np.rint(x / 0.25) + 101, 0, 255).astype(np.uint8)
    packed = run_guarded(
        "low_precision_rows.quantize", words(levels, 4), x=x, scale=np.float32(0.25), zero=np.float32(101)
    )
    np.testing.assert_array_equal(packed.view(np.uint8)[:, : shape[1]], levels)
    expected = words(x.astype(ml_dtypes.bfloat16), 2)
    np.testing.assert_array_equal(run_guarded("low_precision_rows.bfloats", expected, x=x), expected)
    signed = random.integers(-128, 128, wider, np.int8)[:, : shape[1]]
    expected = words((signed.astype(int) + 128).astype(np.uint8), 4)
    np.testing.assert_array_equal(run_guarded("low_precision_rows.bytes", expected, x=signed), expected)


@pytest.mark.parametrize(
    ("x", "scale", "zero"),
    [([], 1, 0), ([0, 0], 1, 0), ([255, 3], 1, 0), ([-510, np.nan], 2, 255), ([*np.zeros(150), -10, 500], 2, 5)],
)
def test_the_range_includes_zero(x, scale, zero):
    assert run_guarded(
        "low_precision_rows.range", dict.fromkeys(["scale", "zero"], np.float32(0)), x=np.float32(x)
    ) == [scale, zero]


def pack_blocks(integers, scales, offsets, bits, block):
    """Packs [column, depth] integers bit by bit, as block_quantized.pyx describes."""
    fields = padded(integers, 1, block).reshape(*scales.shape, block * bits // 32, 32 // bits) + 2 ** (bits - 1)
    lines = (fields << bits * np.arange(32 // bits)).sum(-1).astype(np.uint32)
    header = [part.view(np.uint32)[..., None] for part in (scales, offsets) if part is not None]
    return panels(np.concatenate([*header, lines], -1)), len(header)


@pytest.mark.parametrize(("bits", "block"), [(2, 16), (4, 32), (4, 128), (8, 20), (16, 0)])
@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [size for size in SIZES if size[1]])
def test_block_quantized_weights(rows, depth, columns, bits, block, has_offsets):
    random = np.random.default_rng(depth)
    x, bias, addend = (
        random.normal(size=shape).astype(np.float32) for shape in [(rows, depth), columns, (rows, columns)]
    )
    if bits == 16:
        weights = random.normal(size=(columns, depth)).astype(np.float16)
        packed, header = panels(padded(weights, 1, 2)).reshape(-(-columns // 16), 1, -1, 32).view(np.uint32), 0
    else:
        integers = random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (columns, depth))
        scales, offsets = (random.normal(size=(2, columns, -(-depth // block))) / 2**bits).astype(np.float32)
        packed, header = pack_blocks(integers, scales, offsets if has_offsets else None, bits, block)
        blocks = np.arange(depth) // block
        weights = integers * scales[:, blocks] + offsets[:, blocks] * has_offsets
    y = product("block_quantized.product", addend, x, packed, bias, addend, low=-1, bits=bits, header=header)
    expected = np.maximum(x @ weights.astype(float).T + bias + addend, -1)
    np.testing.assert_allclose(y, expected, atol=2e-6 + 3e-7 * depth)


def test_block_quantized_weights_must_cover_the_depth():
    inputs = [np.zeros((1, 33), np.float32), np.zeros((1, 1, 5, 16), np.uint32), np.zeros(16, np.float32)]
    with pytest.raises(RunError, match="do not agree"):
        product("block_quantized.product", np.empty((1, 16), np.float32), *inputs, bits=4, header=1)


@pytest.mark.parametrize("zero", [0, 201])
@pytest.mark.parametrize(("length", "channels"), [(1, 3), (9, 3), (1, 130), (20, 130)])
def test_byte_convolutions_pad_with_the_zero_point(length, channels, zero):
    random = np.random.default_rng(0)
    x, weights = (
        random.integers(0, 256, (length, channels), np.uint8),
        random.integers(-128, 128, (19, 3, channels), np.int8),
    )
    packed = panels(words(weights.reshape(-1, channels), 4).reshape(19, -1))
    columns = np.zeros(32, np.float32)
    y = product(
        "low_precision.convolve_bytes",
        np.empty((1, length, 19), np.int32),
        words(x, 4)[None],
        packed,
        columns,
        starts=columns.view(np.int32),
        scales=columns,
        small=False,
        padding=zero * 0x01010101,
        windows=[dict(size=3, stride=1, dilation=1, before=1)],
    )
    bordered = np.pad(x.astype(int), [(1, 1), (0, 0)], constant_values=zero)
    np.testing.assert_array_equal(y[0], sum(bordered[tap : tap + length] @ weights[:, tap].T for tap in range(3)))


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 7), (np.int8, -100)])
@pytest.mark.parametrize("count", [0, 1, 3, 4, 18, 67, 16_387])
def test_quantizes_to_a_plain_tensor(count, dtype, zero):
    x = np.random.default_rng(count).integers(-700, 700, count).astype(np.float32) / 4
    expected = np.clip(np.rint(x * 2) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    inputs = dict(x=x, scale=np.float32(0.5), zero=np.float32(zero))
    np.testing.assert_array_equal(
        run_guarded("low_precision_rows.quantize_elements", expected.copy(), **inputs), expected
    )
