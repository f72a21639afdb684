import numpy as np
import pytest
from microsoft_support import compare, integers, microsoft, peer_in_place
from support import assert_close, check, normal, peer, session

import bbrt

HEADS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
TURNS = [5, 1, 1, 1, 1, 9, 1, 3, 1]  # tokens: a prompt, some steps, and more turns
TABLES = list(normal(2, sum(TURNS), 8))


def projections(batch, tokens, seed=0):
    return [normal(batch, tokens, size, seed=3 * seed + index) for index, size in enumerate([64, 32, 32])]


@pytest.mark.parametrize(("tokens", "past", "lengths"), [(5, 0, [5, 5]), (1, 6, [7, 7]), (3, 4, [7]), (1, 6, [7, 4])])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"do_rotary": 1, "softcap": 2.0},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3},
        {"smooth_softmax": 1},
    ],
)
def test_group_query_attention(tokens, past, lengths, attributes):
    batch, caches = len(lengths), normal(2, len(lengths), 2, past, 16)
    for row, length in enumerate(lengths):
        caches[:, row, :, length - tokens :] = 0
    parts = projections(batch, tokens)
    others = [*caches, integers(*lengths) - 1, np.int32(past + tokens), *normal(2, 9, 8)]
    attributes = attributes | {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    assert "attention.softmax" in compare("GroupQueryAttention", parts + others, **attributes)
    check(*microsoft("GroupQueryAttention", [np.concatenate(parts, 2), None, None, *others], **attributes))


def test_group_query_attention_with_positions_a_bias_and_sinks():
    parts = projections(2, 1)
    inputs = [*parts, *normal(2, 2, 2, 4, 16), integers(4, 4), np.int32(5), *normal(2, 9, 8)]
    inputs += [np.array([[7], [2]]), normal(2, 1, 1, 5), normal(4)]
    compare("GroupQueryAttention", inputs, outputs=3, num_heads=4, kv_num_heads=2, do_rotary=1)


def converse(caches, later_inputs, resident=lambda total: total, tolerance=1e-5, **attributes):
    """Compares each turn with ONNX Runtime's. Each runtime keeps its own cache, of which `resident` rows count."""

    def inputs(tokens, total, caches):
        lengths = [integers(total - 1), np.array(total, np.int32)]
        return [*projections(1, tokens, total), *caches, *lengths, *later_inputs(tokens, total)]

    model, feed = microsoft("GroupQueryAttention", inputs(1, 1, caches), open_axes=True, **HEADS, **attributes)
    runners = [session(model), *(bbrt.compile(model, optimize=optimize) for optimize in (True, False))]
    states = [caches] * 3
    for tokens, total in zip(TURNS, np.cumsum(TURNS)):
        feeds = [dict(zip(feed, [x for x in inputs(tokens, total, state) if x is not None])) for state in states]
        expected = runners[0].run(None, feeds[0])
        results = [list(runner.run(each).values()) for runner, each in zip(runners[1:], feeds[1:])]
        for found in results:
            assert_close(found[0], expected[0], tolerance)
            for cache, wanted in zip(found[1:], expected[1:]):
                assert cache.shape == wanted.shape
                assert_close(cache[:, :, : resident(total)], wanted[:, :, : resident(total)])
        states = [result[1:] for result in (expected, *results)]


@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize(("bits", "dtype"), [(8, np.int8), (4, np.uint8)])
def test_quantised_cache(bits, dtype, kind):
    scales = (1 + np.abs(normal(2, *([1] if kind == "PER_TENSOR" else [1, 2, 1, 16])))) / 2 ** (bits - 2)
    caches = list(np.zeros((2, 1, 2, 0, 2 * bits), dtype))
    attributes = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits, "do_rotary": 1}
    converse(caches, lambda *_: [*TABLES, None, None, None, *scales], **attributes)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("window", "capacity"), [(4, 4), (4, 7), (1, 2), (6, 30)])
def test_sliding_cache(window, capacity, biased):
    def resident(total):
        return total if total <= capacity else window + (total - capacity - 1) % (capacity - window + 1)

    def later_inputs(tokens, total):
        return [*TABLES, None, normal(1, 4, tokens, total) if biased else None]

    caches = list(np.full((2, 1, 2, capacity, 16), np.nan, np.float32))
    converse(caches, later_inputs, resident, sliding_window_cache=1, local_window_size=window, do_rotary=1)


def test_sliding_cache_of_integers():
    attributes = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    caches, later = list(np.zeros((2, 1, 2, 4, 16), np.int8)), [None] * 5 + [np.float32([0.03])] * 2
    converse(caches, lambda *_: later, sliding_window_cache=1, local_window_size=4, **attributes)


def test_a_sliding_cache_that_is_too_short():
    inputs = [*projections(1, 1), *normal(2, 1, 2, 3, 16), integers(0), np.int32(1)]
    model, _ = microsoft("GroupQueryAttention", inputs, sliding_window_cache=1, local_window_size=4, **HEADS)
    with pytest.raises(bbrt.ModelError, match="a sliding cache of 3 cannot hold a window of 4"):
        bbrt.compile(model)


@pytest.mark.parametrize("attributes", [{}, {"sliding_window_cache": 1, "local_window_size": 11}])
def test_padded_chunks(attributes):
    counts, ends = integers(4, 0, 2, 1), integers(4, 7, 10, 1) + (integers(0, 9, 3, 0) if attributes else 0)
    inputs = [*projections(4, 4), *normal(2, 4, 2, 12, 16), ends - 1, np.int32(16 if attributes else 12)]
    inputs += [*TABLES, *[None] * 7, counts]
    model, feed = microsoft("GroupQueryAttention", inputs, do_rotary=1, **HEADS, **attributes)
    found, expected = list(bbrt.compile(model).run(feed).values()), peer(model, feed)
    for row, (count, end) in enumerate(zip(counts, np.minimum(ends, 11))):
        assert_close(found[0][row, :count], expected[0][row, :count])
        for cache, wanted in zip(found[1:], expected[1:]):
            assert_close(cache[row, :, :end], wanted[row, :, :end])


@pytest.mark.parametrize("tokens", [1, 2, 6])
def test_a_layer_that_shares_anothers_cache(tokens):
    inputs = [normal(1, tokens, 64), *normal(2, 1, 0, 32), *normal(2, 1, 2, 6, 16), integers(5), np.int32(6), *TABLES]
    compare("GroupQueryAttention", inputs, do_rotary=1, **HEADS)


def test_normalised_queries_and_keys():
    """ONNX Runtime has these on a GPU only, so it is given them already normalised."""

    def normalised(x, weight, epsilon):
        heads = x.reshape(1, 3, -1, 16)
        return (heads / np.sqrt(np.mean(heads**2, -1, keepdims=True) + np.float32(epsilon)) * weight).reshape(x.shape)

    (q, k, v), weights = projections(1, 3), normal(2, 16)
    others = [v, *normal(2, 1, 2, 2, 16), integers(4), np.int32(5), *TABLES]
    inputs = [normalised(q, weights[0], 0.5), normalised(k, weights[1], 0.1), *others]
    expected = peer(*microsoft("GroupQueryAttention", inputs, do_rotary=1, **HEADS))
    inputs, epsilons = [q, k, *others, *[None] * 5, *weights], {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.1}
    check(*microsoft("GroupQueryAttention", inputs, do_rotary=1, **epsilons, **HEADS), expected=expected)


def test_sparse_attention():
    row_starts = integers([0, 1, 3, 5, 8], [0, 1, 3, 6, 9])
    columns = integers([0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3])
    caches, attributes = list(np.zeros((2, 1, 2, 64, 16), np.float32)), {"sparse_block_size": 16, "do_rotary": 1}
    for tokens, total in [(47, 47), (1, 48), (1, 49), (1, 50)]:
        inputs = [*projections(1, tokens, total), *caches, row_starts, columns, np.int32(total), integers(total)]
        model, feed = microsoft(
            "SparseAttention", [*inputs, *normal(2, 64, 8)], constants=[5, 6], **HEADS, **attributes
        )
        expected = peer_in_place(model, feed, ["x3", "x4"])
        check(model, feed, expected=expected)
        caches = expected[1:]
