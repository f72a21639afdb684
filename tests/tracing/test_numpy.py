import itertools

import numpy as np
import pytest
from support import normal
from tracing_support import like_numpy, same

import bbrt
from bbrt.tracing.values import implementations

X, V, M = normal(3, 4, 5), normal(5), normal(5, 5)
K = np.array([[-7, 3, 0, 5, -1], [2, -3, 4, 0, 1]])
FLOATS = np.array([-np.inf, -7.5, -2, -0.5, -0.0, 0, 1e-9, 0.5, 1, 2.5, 3, np.inf, np.nan])
UFUNCS = [each for each in implementations() if isinstance(each, np.ufunc) and not each.signature]


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_each_ufunc_on_special_values(ufunc):
    cases = []
    for values in (FLOATS, FLOATS.astype(np.float32), np.array([-128, -7, -1, 0, 2, 3, 127], np.int8), FLOATS > 0):
        second = (
            values[values >= 0] if values.dtype.kind == "i" and ufunc.__name__[-5:] in ("power", "shift") else values
        )
        first = values[values != 0] if ufunc is np.reciprocal and values.dtype.kind != "f" else values
        operands = (first[:, None], second)[: ufunc.nin]
        try:
            with np.errstate(all="ignore"):
                cases.append((operands, ufunc(*operands)))
        except TypeError:
            continue
    found = bbrt.jit(lambda groups: [ufunc(*each) for each in groups])([operands for operands, _ in cases])
    for results, (_, expected) in zip(found, cases):
        for result, wanted in zip(*((results, expected) if ufunc.nout > 1 else ([results], [expected]))):
            assert result.dtype == wanted.dtype
            tolerance = 8 * np.finfo(wanted.dtype).eps if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=np.finfo(np.float32).tiny)


def test_promotion():
    arrays = [np.array([1, 2, 3]).astype(code) for code in ("?", "i1", "u1", "i4", "u8", "i8", "f2", "f4", "f8")]

    def function(arrays):
        pairs = itertools.product(arrays, [*arrays, 2, 2.5, True, np.float32(2)])
        return [(a * b, b / a, a < b, np.where(a > 1, a, b)) for a, b in pairs]

    same(bbrt.jit(function)(arrays), function(arrays), 1e-3)


FUNCTIONS = """
(x + 1) * 2 - x / 3 + 2 ** x - abs(-x) ** 1.5
k // 2, k % -3, -k // k[::-1].clip(1), k / 2, (k > 0) & (k != 3) | ~(k < 5), k << 2, k >> 1, x // 0.3, x % 0.7
x.sum(), x.sum(1), x.mean((0, 2), keepdims=True), x.max(-1), x.min(), x.prod(0), x.var(1, ddof=1), x.std()
k.sum(0), (k > 0).sum(), k.mean(), k.any(1), (k > -9).all(), x.argmax(1), x.argmin(), np.ptp(x, 1), np.count_nonzero(k)
x.sum(()), x.sum(1) / x.shape[1], x / x.size, x.reshape(x.shape[0], -1), x[: x.shape[0] // 2], x.cumsum(1), k.cumsum()
x.T, x.mT, x.transpose(1, 0, 2), np.moveaxis(x, 0, -1), x.swapaxes(0, 1), x.ravel(), np.expand_dims(x, (0, -1)).squeeze(0)
np.concatenate([x, x * 2], 1), np.stack([v, v], -1), np.hstack([v, k[0]]), np.vstack([m, v]), np.column_stack([v, m])
np.split(x, 2, 1), np.array_split(x, 3, -1), np.split(v, [1, 3]), np.tile(k, (2, 1, 2)), np.repeat(k, 2, 0), np.flip(x)
np.roll(x, 2, 1), np.roll(k, -3), np.pad(m, ((1, 2), (0, 1))), np.pad(v, 2, "reflect"), np.diff(x, 2), np.tril(m, -1)
np.zeros_like(x), np.full_like(k, 3), np.ones((x.shape[0], 2), like=x), np.arange(x.shape[1], like=x), np.broadcast_to(v, m.shape)
np.diag(v), np.diag(v, -1), np.diag(m, 1), np.diagonal(x, -1, 0, 2), np.trace(m), np.eye(m.shape[0], like=m), np.meshgrid(v, k[0])
x @ v, v @ m, np.dot(x, m), np.dot(m, x.mT), np.vecdot(x, v), np.outer(v, v), np.inner(x, m), np.tensordot(x, x, ([0, 1], [0, 1]))
np.einsum("abc,cd->dba", x, m), np.linalg.norm(x), np.linalg.norm(x, 1, 1), np.cross(x[..., :3], v[:3]), np.subtract.outer(v, k)
x[1], x[-1, 2], x[:, 1:3], x[..., ::2], x[::-1, None, 3:0:-2], x[:, -9::-1], x[9:], x[None, ..., None, 0], x[:, :-9:-1]
x[k % 3], x[:, [0, 2]], x[[0, 1], :, [2, 3]], x[:, [[0], [1]], [2, 3]], x[0, :, [1, 2]], x[:, 0, k % 5], x[:, [1], None, 2]
x[x > 0], x[:, :, v > 0], x[[True, False, True]], x[k[0, 1] - 2], x[:, k[1, 0] :], np.nonzero(k), np.take(x, k % 4, 1)
np.sort(x, 1), np.argsort(k), np.take_along_axis(m, k[:1].T % 5, 1), np.median(x, 1), np.median(x), np.where(k)[1]
np.clip(x, -0.5, v), np.round(x, 1), np.select([k > 2, k < 0], [k, -k], 9), np.isclose(x, v), np.average(m, 0, abs(v))
"""  # noqa: E501


@pytest.mark.parametrize("text", FUNCTIONS.strip().splitlines())
def test_functions_have_numpys_meaning(text):
    like_numpy(eval(f"lambda x, v, m, k: ({text})"), X, V, M, K)


def test_integers_compare_by_value():
    like_numpy(lambda x: (x == 300, x > -300, x < 1), np.arange(3, dtype=np.int8))


def test_updates():
    def changed(index, items, ufunc=None):
        copy = X.copy()
        ufunc.at(copy, index, items) if ufunc else copy.__setitem__(index, items)
        return copy

    def function(x, v):
        return x.at[1].set(v), x.at[:, 1:3].add(v), x.at[[0, 0, 2]].add(1), x.at[x > 0].set(0), x.at[0, 1, 2].max(9)

    expected = changed(1, V), changed(np.s_[:, 1:3], V, np.add), changed([0, 0, 2], 1, np.add), changed(X > 0, 0)
    like_numpy(function, X, V, expected=(*expected, changed((0, 1, 2), 9)))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(side):
    like_numpy(lambda a, v: np.searchsorted(a, v, side), FLOATS, FLOATS[::-1], open_axes=[False])


def test_a_constant_indexed_by_a_traced_value():
    like_numpy(lambda k: bbrt.asarray(M)[k % 5], K)
