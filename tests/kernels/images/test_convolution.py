import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, check, kernels_of, normal, parse, single, with_constants

import bbrt


def plain_convolution(x, w, b, strides, dilations, pads, group):
    rank = x.ndim - 2
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])])
    counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, d, s in zip(x.shape[2:], w.shape[2:], dilations, strides)]
    y = np.zeros((len(x), group, len(w) // group, *counts))
    for tap in itertools.product(*map(range, w.shape[2:])):
        cut = x[
            (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in zip(tap, dilations, counts, strides)))
        ]
        filters = w[(..., *tap)].reshape(group, len(w) // group, w.shape[1])
        y += np.einsum("ngi...,goi->ngo...", cut.reshape(len(x), group, w.shape[1], *counts), filters)
    return y.reshape(len(x), len(w), *counts) + b.reshape(-1, *[1] * rank)


@st.composite
def windows(draw, sizes=(1, 2, 3, 3, 5, 7), slack=21):
    rank = draw(st.sampled_from([1, 2, 2, 3]))

    def each(*choices):
        return [draw(st.sampled_from(choices)) for _ in range(rank)]

    kernel, dilations = each(*sizes[: 3 if rank == 3 else None]), each(1, 1, 1, 2, 3)
    lengths = [(k - 1) * d + draw(st.integers(1, slack if rank < 3 else 4)) for k, d in zip(kernel, dilations)]
    return kernel, lengths, dict(strides=each(1, 1, 2, 3), dilations=dilations, pads=each(0, 1, 2) + each(0, 1, 4))


WHOLE = [(1, 1, 5), (1, 3, 16), (1, 33, 70), (1, 30, 1), (1, 17, 3)]
DEPTHWISE = [(19, 1, 1), (32, 1, 1), (4, 1, 2)]
GROUPS = st.sampled_from([*WHOLE, *DEPTHWISE, (3, 2, 5), (5, 3, 16), (3, 7, 32), (11, 8, 8), (7, 2, 4)])


@settings(max_examples=160, deadline=None, derandomize=True)
@given(windows(), GROUPS, st.integers(0, 2), st.booleans(), st.sampled_from([np.float32] * 5 + [np.float64]))
def test_convolution(window, groups, batch, stored, dtype):
    (kernel, lengths, attributes), (group, inputs, outputs) = window, groups
    shapes = (batch, group * inputs, *lengths), (group * outputs, inputs, *kernel), (group * outputs,)
    arrays = [normal(*shape, dtype=dtype) for shape in shapes]
    model, feed = single("Conv", arrays, (1, 2) * stored, open_axes=stored, group=group, **attributes)
    check(model, feed, expected=[plain_convolution(*arrays, group=group, **attributes).astype(dtype)])


@settings(max_examples=80, deadline=None, derandomize=True)
@given(windows(sizes=(1, 2, 3, 4), slack=6), GROUPS, st.booleans(), st.booleans())
def test_transposed_convolution(window, groups, stored, extra):
    (kernel, lengths, attributes), (group, inputs, outputs) = window, groups
    shapes = (2, group * inputs, *(n + 6 for n in lengths)), (group * inputs, outputs, *kernel), (group * outputs,)
    attributes["output_padding"] = [(stride - 1) * extra for stride in attributes["strides"]]
    arrays = [normal(*shape) for shape in shapes]
    check(*single("ConvTranspose", arrays, (1, 2) * stored, open_axes=stored, group=group, **attributes))


@pytest.mark.parametrize(
    ("kernel", "lengths", "strides", "dilations"),
    [
        ((3, 3), (30, 37), (1, 1), (1, 1)),
        ((3, 3), (9, 430), (1, 1), (1, 1)),
        ((3, 3), (40, 50), (1, 1), (2, 3)),
        ((3, 1), (71, 13), (1, 1), (1, 1)),
        ((3, 5), (20, 55), (2, 1), (1, 1)),
        ((2,), (900,), (1,), (1,)),
        ((3,), (2000,), (1,), (2,)),
        ((7,), (701,), (1,), (12,)),
        ((11,), (500,), (1,), (1,)),
    ],
)
@pytest.mark.parametrize("channels", [(40, 40), (70, 70)])
def test_winograd_with_its_epilogue(kernel, lengths, strides, dilations, channels):
    pads = [(k - 1) * d // 2 for k, d in zip(kernel, dilations)] * 2
    axes = ",".join("?" * (len(kernel) + 2))
    model = parse(f"""(float[{axes}] x) => (y) {{
        c = Conv<strides={list(strides)}, dilations={list(dilations)}, pads={pads}>(x, w, b)
        other = Conv<strides={list(strides)}, dilations={list(dilations)}, pads={pads}>(x, v)
        s = Add(c, other) r = Relu(s) y = Sqrt(r)
    }}""")
    with_constants(
        model, w=normal(*channels, *kernel), v=normal(*channels, *kernel, seed=1), b=normal(channels[0]) + 300
    )
    feed = {"x": normal(2, channels[1], *lengths)}
    compiled = check(model, feed)
    assert kernels_of(compiled) == ["movement.copy", "winograd.convolve", "winograd.convolve", "movement.copy"]
    for threads in (1, 3, 7):
        np.testing.assert_array_equal(compiled(**feed), bbrt.compile(model, threads=threads)(**feed))
    assert not np.array_equal(compiled(**feed), bbrt.compile(model, optimize=False)(**feed))  # so it was not direct


def test_narrow_groups_make_one_instruction():
    model = parse("(float[n,96,h,w] x) => (y) { c = Conv<pads=[1,1,1,1], group=24>(x, w) s = Add(c, x) y = Relu(s) }")
    compiled = check(with_constants(model, w=normal(96, 4, 3, 3)), {"x": normal(2, 96, 19, 23)})
    assert [name for name in kernels_of(compiled) if name != "movement.copy"] == ["convolution.grouped_with_gaps"]


def test_a_run_of_convolutions_stays_channels_last():
    model = parse("""(float[n,3,h,w] x) => (y) {
        a = Conv<pads=[1,1,1,1]>(x, first) b = Mul(a, scale) c = HardSwish(b)
        d = Conv<pads=[1,1,1,1], group=8>(c, each) e = Add(d, c) f = Concat<axis=1>(e, c)
        y = Conv(f, mix)
    }""")
    with_constants(
        model, first=normal(8, 3, 3, 3), scale=normal(8, 1, 1), each=normal(8, 1, 3, 3), mix=normal(5, 16, 1, 1)
    )
    compiled = check(model, {"x": normal(2, 3, 9, 20)}, {"x": normal(1, 3, 1, 1)})
    assert kernels_of(compiled)[1:-1] == ["convolution.direct", "depthwise.convolve", "dense.product"]


def test_window_larger_than_the_input_is_refused():
    model, _ = single("Conv", [normal(1, 1, 9), normal(1, 1, 5)], constants=[1], open_axes=True)
    compiled = bbrt.compile(model)
    with pytest.raises(bbrt.InputError, match="a window of 5 does not fit an axis of 2"):
        compiled(normal(1, 1, 2))
    assert_close(compiled(np.zeros((1, 1, 5), "f")), np.zeros((1, 1, 1), "f"))
