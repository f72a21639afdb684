import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support import normal, parse, single, with_constants

import bbrt
import bbrt.ort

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


def calls(run, count=3):
    return [np.asarray(run()).tobytes() for _ in range(count)]


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("RandomNormal", [], {"shape": [64], "seed": 0.0}),
        ("RandomUniformLike", [normal(64)], {"seed": 1.5}),
        ("Bernoulli", [np.full(64, 0.5, "f")], {"seed": 1.0}),
        ("Multinomial", [normal(64, 5)], {"seed": 1.0}),
        ("Dropout", [normal(64), np.float32(0.5), True], {"seed": 1}),
    ],
)
def test_an_operators_seed_starts_a_sequence(operator, inputs, attributes, tmp_path, monkeypatch):
    monkeypatch.setenv("BBRT_CACHE_DIR", str(tmp_path / "cache"))
    proto, _ = single(operator, inputs, constants=range(3), opset=22, **attributes)
    sequence = calls(model := bbrt.compile(proto))
    assert len(set(sequence)) == 3
    onnx.save(proto, tmp_path / "m.onnx")
    model.save(tmp_path / "m.bbrt")
    loaded = [bbrt.load(tmp_path / name) for name in ("m.onnx", "m.onnx", "m.bbrt")]
    for fresh in *loaded, pickle.loads(pickle.dumps(model)), bbrt.compile(proto, optimize=False):
        assert calls(fresh) == sequence
    assert calls(bbrt.compile(proto, seed=7)) == sequence[:1] * 3


def test_threads_share_the_sequence_and_nearby_seeds_do_not():
    def seeded(seed):
        return bbrt.compile(single("Dropout", [normal(5000), 0.5, True], constants=range(3), seed=seed)[0])

    with ThreadPoolExecutor(4) as pool:
        drawn = [each for part in pool.map(calls, [seeded(1)] * 4, [25] * 4) for each in part]
    assert sorted(drawn) == sorted(calls(seeded(1), 100))
    assert len({*drawn, *calls(seeded(2), 100)}) == 200


def test_feeding_a_weight_carries_the_sequence_on():
    text = "(float[2000] w) => (y) { y = RandomUniformLike<seed = 1.0>(w) }"
    proto = with_constants(parse(text), w=normal(2000))
    model = bbrt.compile(proto)
    assert [model().tobytes(), model(w=normal(2000)).tobytes(), model().tobytes()] == calls(bbrt.compile(proto))


def test_set_seed_starts_a_sequence_in_each_session(monkeypatch):
    def sequence(seed):
        bbrt.ort.set_seed(seed)
        session = bbrt.ort.InferenceSession(parse(TWO_DRAWS).SerializeToString())
        drawn, again = (
            [draw.tobytes() for _ in range(3) for draw in each.run(None, {})]
            for each in (session, pickle.loads(pickle.dumps(session)))
        )
        assert drawn == again
        return drawn

    monkeypatch.setattr(bbrt.ort.environment, "session_seed", None)
    assert sequence(1) == sequence(1)
    assert len({*sequence(1), *sequence(-1)}) == 12


@pytest.mark.parametrize("seed", [None, 1])
def test_a_loop_that_runs_in_pieces_draws_anew_on_each_trip(seed):
    proto = parse("""(float[n] x) => (y, last) <int64 trips = {3}, int64[1] zero = {0}> {
        last, y = Loop(trips, "", x) <body = trip (int64 i, bool c, v) => (c, w, drawn) {
            w = Unsqueeze(v, zero)
            drawn = RandomUniform<shape = [4], seed = 2.0>() }> }""")

    def rows(model):
        return [row.tobytes() for _ in range(2) for row in model(normal(2))[0]]

    drawn = rows(model := bbrt.compile(proto, seed=seed))
    assert model.piecewise
    assert len(set(drawn)) == (6 if seed is None else 3)
    assert rows(bbrt.compile(proto, seed=seed)) == drawn


@pytest.mark.parametrize("inside", ["nothing", "cond", "scan"])
def test_a_backward_pass_sees_the_numbers_of_its_forward_pass(inside):
    def drop(x):
        return bbrt.op.Dropout(x, np.float32(0.5), np.True_, seed=3)

    def total(x):
        if inside == "scan":
            y = bbrt.scan(lambda carried, _: (drop(carried), None), x, np.arange(2))[0]
        else:
            y = bbrt.cond(x[0] > 0, drop, np.negative, x) if inside == "cond" else drop(x)
        return y.sum(), y

    function = bbrt.jit(bbrt.grad(total, has_aux=True))
    results = [function(np.ones(4000, "f")) for _ in range(2)]
    for gradient, y in results:
        np.testing.assert_array_equal(gradient, y)
        assert (y > 0).mean() == pytest.approx(0.25 if inside == "scan" else 0.5, abs=0.03)
    assert not np.array_equal(*results)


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
