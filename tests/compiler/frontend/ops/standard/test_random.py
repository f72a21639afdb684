import os

import numpy as np
import pytest
from support import normal, parse, single

import bbrt

TWO_DRAWS = "() => (a, b) { a = RandomNormal<shape = [50000]>() b = RandomNormal<shape = [50000]>() }"


def run(operator, inputs, **attributes):
    model, feed = single(operator, inputs, opset=22, **attributes)
    return bbrt.compile(model, seed=0)(**feed)


def test_unseeded_draws_are_never_folded_merged_or_repeated():
    model = bbrt.compile(parse(TWO_DRAWS))
    assert len({draw.tobytes() for _ in range(2) for draw in model()}) == 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_draws_afresh():
    model = bbrt.compile(parse(TWO_DRAWS), threads=1)
    model()
    source, sink = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(sink, model()[0][:8].tobytes())
        finally:
            os._exit(0)
    os.close(sink)
    with os.fdopen(source, "rb") as pipe:
        drawn = pipe.read()
    os.waitpid(child, 0)
    assert len(drawn) == 32
    assert drawn != model()[0][:8].tobytes()


def test_a_seed_repeats_whatever_the_threads_or_the_optimiser():
    a, b = bbrt.compile(parse(TWO_DRAWS), seed=1, threads=1)()
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.02
    np.testing.assert_array_equal(bbrt.compile(parse(TWO_DRAWS), seed=1, threads=2, optimize=False)(), (a, b))
    assert not np.array_equal(bbrt.compile(parse(TWO_DRAWS), seed=2)()[0], a)


def test_an_operator_keeps_its_own_seed():
    model, _ = single("RandomUniform", [], shape=[9], seed=3.0)
    np.testing.assert_array_equal(bbrt.compile(model)(), bbrt.compile(model, seed=5)())


@pytest.mark.parametrize("seed", [None, 1])
def test_each_trip_of_nested_loops_draws_its_own(seed):
    model = parse("""() => (y) <int64 n = {3}> {
        y = Loop(n, "") <body = outer (int64 i, bool c) => (c, row) {
            row = Loop(n, "") <body = inner (int64 j, bool d) => (d, x) { x = RandomUniform<shape = [4]>() }> }> }""")
    assert len(np.unique(bbrt.compile(model, seed=seed)().reshape(9, 4), axis=0)) == 9


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_moments(dtype):
    like = np.zeros((100, 200), dtype)
    uniform = run("RandomUniformLike", [like], open_axes=True, low=2.0, high=5.0)
    gaussian = run("RandomNormalLike", [like], mean=-1.0, scale=3.0)
    assert uniform.dtype == gaussian.dtype == dtype
    assert (uniform.min(), uniform.max()) == pytest.approx((2, 5), abs=0.01)
    assert (gaussian.mean(dtype=float), gaussian.std(dtype=float)) == pytest.approx((-1, 3), abs=0.08)


def test_bernoulli():
    drawn = run("Bernoulli", [np.tile(np.float32([0, 1, 0.2]), (10000, 1))], dtype=9)
    assert drawn.mean(0).tolist() == [0, 1, pytest.approx(0.2, abs=0.015)]


def test_multinomial():
    chances = np.float32([[0.1, 0.2, 0.7], [0.5, 0.25, 0.25]])
    drawn = run("Multinomial", [np.log(chances) + 9], sample_size=10000)
    assert drawn.dtype == np.int32
    np.testing.assert_allclose([np.bincount(row) / 10000 for row in drawn], chances, atol=0.02)


@pytest.mark.parametrize("constants", [(), (1, 2)])
@pytest.mark.parametrize("training", [False, True])
def test_dropout(constants, training):
    x, kept = normal(10000), 0.25 if training else 1
    y, mask = run("Dropout", [x, np.float32(0.75), training], constants=constants, outputs=2)
    assert mask.mean() == pytest.approx(kept, abs=0.015)
    np.testing.assert_array_equal(y, x * mask / np.float32(kept))


def test_dropout_refuses_a_ratio_of_one():
    with pytest.raises(bbrt.Error, match="under 1"):
        run("Dropout", [normal(2), np.float32(1), True])
