import numpy as np
import pytest
from guarded import run_guarded, scattered

from bbrt.errors import RunError
from bbrt.kernels.sequences.attention import MASKED_ROWS, NAN_ROWS, NO_ROWS


def attend(q, k, v, select=False, bias=0, lengths=0, positions=0, sinks=0, *, scale=0.3, softcap=0.0, fill=-np.inf,
           selected=True, guard=MASKED_ROWS, left=-1, right=-1, position=0, starts=0, longest=0):  # fmt: skip
    masks = dict(
        select=np.asarray(select, bool), bias=np.asarray(bias, np.float32), sinks=np.asarray(sinks, np.float32)
    )
    places = dict(lengths=np.asarray(lengths, np.int64), positions=np.asarray(positions, np.int64), position=position)
    places |= dict(starts=np.asarray(starts, np.int64), longest=longest)
    output = np.empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3] + 1), np.float32)[..., :-1]
    scoring = dict(scale=scale, softcap=softcap, fill=fill, selected=selected, guard=guard, left=left, right=right)
    y = run_guarded("attention.softmax", output, queries=q, keys=k, values=v, **masks, **places, **scoring)
    return y.transpose(0, 2, 1, 3)


def reference(q, k, v, select=None, bias=0, lengths=None, positions=None, sinks=None, *, scale=0.3, softcap=0.0,
              fill=-np.inf, selected=True, left=-1, right=-1, position=0):  # fmt: skip
    k, v = (np.repeat(array.astype(np.float64), q.shape[1] // k.shape[1], axis=1) for array in (k, v))
    scores = q @ k.swapaxes(2, 3) * scale
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    scores = (scores if select is None else np.where(select == selected, scores, fill)) + bias
    key = np.arange(k.shape[2])
    place = np.arange(q.shape[2])[:, None] + np.reshape(position if positions is None else positions, (-1, 1, 1, 1))
    seen = ((left < 0) | (key >= place - left)) & ((right < 0) | (key <= place + right))
    seen = seen & (key < np.reshape(len(key) if lengths is None else lengths, (-1, 1, 1, 1)))
    weights = np.exp(np.where(seen, scores, -np.inf))
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return weights / np.where(total == 0, 1, total) @ v


def operands(random, queries, keys, depth=8, width=5, heads=2, key_heads=2):
    shapes = [(2, heads, queries, depth), (2, key_heads, keys, depth), (2, key_heads, keys, width)]
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def check(*inputs, **options):
    np.testing.assert_allclose(attend(*inputs, **options), reference(*inputs, **options), rtol=1e-5, atol=3e-6)


@pytest.mark.parametrize("queries", [0, 1, 2, 4, 5, 17, 49, 100])
@pytest.mark.parametrize("keys", [0, 1, 7, 16, 33, 256, 257, 600])
def test_sizes_groups_and_strides(queries, keys):
    random = np.random.default_rng([queries, keys])
    for depth, width, heads, key_heads in [(32, 32, 2, 2), (15, 15, 3, 1), (1, 70, 4, 2), (20, 1, 1, 1), (0, 3, 1, 1)]:
        q, k, v = operands(random, queries, keys, depth, width, heads, key_heads)
        check(q, k, v)
        check(scattered(q, random, 1), scattered(k, random), scattered(v, random), right=0, position=keys - queries)


@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (6, 6), (60, 530)])
def test_masks_broadcast(queries, keys):
    random = np.random.default_rng(0)
    q, k, v = operands(random, queries, keys, heads=4)
    for shape in [(2, 4, queries, keys), (2, 1, 1, keys), (1, 1, queries, keys), (1, 4, queries, 1)]:
        select, bias = random.random(shape) < 0.6, random.standard_normal(shape, np.float32)
        check(q, k, v, select)
        check(q, k, v, bias=np.where(select, bias, -np.inf), softcap=1.5)
        check(q, k, v, select, bias, selected=False, fill=-2.0, softcap=2.0, left=70)


@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (9, 20), (110, 700)])
@pytest.mark.parametrize(("left", "right"), [(-1, -1), (-1, 0), (0, 0), (3, 18), (270, -1)])
def test_windows_lengths_and_sinks(queries, keys, left, right):
    random = np.random.default_rng(0)
    q, k, v = operands(random, queries, keys, heads=4)
    lengths = np.array([keys - 3, 5])
    check(q, k, v, lengths=lengths, positions=lengths - queries, left=left, right=right)
    check(q, k, v, sinks=random.standard_normal(4, np.float32), position=keys // 2, left=left, right=right)


@pytest.mark.parametrize("queries", [1, 8])
def test_keys_beyond_the_length_are_never_used(queries):
    q, k, v = operands(np.random.default_rng(0), queries, 40)
    k[:, :, 21:] = v[:, :, 21:] = np.nan
    np.testing.assert_allclose(attend(q, k, v, lengths=[21]), reference(q, k[:, :, :21], v[:, :, :21]), atol=1e-6)


@pytest.mark.parametrize(
    ("guard", "masked", "nan"), [(NO_ROWS, np.nan, np.nan), (MASKED_ROWS, 0, np.nan), (NAN_ROWS, 0, 0)]
)
def test_guards(guard, masked, nan):
    q, k, v = operands(np.random.default_rng(0), 5, 300)
    bias = np.zeros((1, 1, 5, 300), np.float32)
    bias[..., 0, :], bias[..., 1, 7], bias[..., 2, 290], bias[..., 3, :] = -np.inf, np.nan, np.inf, np.finfo("f").min
    result = attend(q, k, v, bias=bias, guard=guard)
    np.testing.assert_array_equal(result[:, :, 0], masked)
    np.testing.assert_array_equal(result[:, :, 1:3], nan)
    np.testing.assert_allclose(result[:, :, 3], v.mean(axis=2), atol=1e-6)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("f").min])
def test_masks_that_hide_the_ends_of_rows(hidden):
    q, k, v = operands(np.random.default_rng(0), 300, 300)
    causal = np.tri(300, dtype=bool)[None, None]
    expected = reference(q, k, v, right=0)
    np.testing.assert_allclose(attend(q, k, v, bias=np.where(causal, 0, hidden)), expected, atol=3e-6)
    np.testing.assert_allclose(attend(q, k, v, ~causal, selected=False, fill=hidden), expected, atol=3e-6)


def test_large_scores_do_not_overflow():
    q, k, v = operands(np.random.default_rng(0), 6, 600)
    best = np.argmax(q @ k.swapaxes(2, 3), axis=3)
    np.testing.assert_allclose(attend(q, k, v, scale=1e6), np.take_along_axis(v, best[..., None], 2), atol=1e-6)


def test_a_mask_of_the_wrong_size_is_refused():
    with pytest.raises(RunError, match="mask does not broadcast"):
        attend(*operands(np.random.default_rng(0), 3, 4), bias=np.zeros((1, 1, 3, 5)))


@pytest.mark.parametrize(("heads", "key_heads", "state_heads"), [(4, 2, 2), (2, 2, 6)])
@pytest.mark.parametrize(("tokens", "depth", "width"), [(0, 2, 2), (5, 3, 1), (3, 17, 70)])
def test_linear_attention(heads, key_heads, state_heads, tokens, depth, width):
    random = np.random.default_rng(0)
    output_heads = max(heads, state_heads)
    q, k, v, decay, rates = (
        random.random((2, tokens, *shape), np.float32) / 2
        for shape in [(heads, depth), (key_heads, depth), (state_heads, width), (state_heads, depth), (state_heads,)]
    )
    state = random.random((2, state_heads, depth, width), np.float32)
    shapes = dict(y=(2, tokens, output_heads, width), state=state.shape, states=(2, tokens, *state.shape[1:]))
    outputs = {name: np.empty(shape, "f") for name, shape in shapes.items()}
    result, last, states = run_guarded(
        "linear_attention.sequence",
        outputs,
        queries=q,
        keys=k,
        values=v,
        state=state,
        decay=decay,
        rates=rates,
        scale=0.5,
    )
    q, k = np.repeat(q, output_heads // heads, 2), np.repeat(k, state_heads // key_heads, 2)
    for token in range(tokens):
        state = state * decay[:, token, ..., None]
        change = rates[:, token, :, None] * (v[:, token] - np.einsum("bhd,bhdw->bhw", k[:, token], state))
        state = state + k[:, token, ..., None] * change[:, :, None]
        read = np.einsum("bhd,bhdw->bhw", q[:, token], np.repeat(state, output_heads // state_heads, 1))
        np.testing.assert_allclose(states[:, token], state, atol=1e-6)
        np.testing.assert_allclose(result[:, token], 0.5 * read, atol=1e-6)
    np.testing.assert_allclose(last, state, atol=1e-6)


@pytest.mark.parametrize("lengths", [[1], [2, 1], [5, 0, 70, 1, 49], [300, 3]])
@pytest.mark.parametrize("right", [-1, 0])
def test_sequences_that_lie_end_to_end(lengths, right):
    random, starts, longest = np.random.default_rng(0), np.cumsum([0, *lengths]), max(lengths) + 2
    q, k, v = (random.standard_normal((1, heads, starts[-1], 12), np.float32) for heads in (4, 2, 2))
    bias = random.standard_normal((len(lengths), 4, longest, longest), np.float32)
    found = attend(q, k, v, bias=bias, starts=starts, longest=longest, right=right)
    for index in np.flatnonzero(lengths):
        own, length = np.s_[:, :, starts[index] : starts[index + 1]], lengths[index]
        expected = reference(q[own], k[own], v[own], bias=bias[index, :, :length, :length], right=right)
        np.testing.assert_allclose(found[own], expected, atol=1e-5)
