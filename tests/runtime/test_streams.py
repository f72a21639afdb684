import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sketches import sketch
from support import assert_close, normal, parse, peer

import bbrt

ATTENTION = parse("""(float[b,t,3,8] x, float[b,3,past,8] keys, float[b,3,past,8] values) => (y, new_keys, new_values) {
    q = Transpose<perm=[0,2,1,3]>(x)
    v = Neg(q)
    new_keys = Concat<axis=2>(keys, q)
    new_values = Concat<axis=-2>(values, v)
    k = Transpose<perm=[0,1,3,2]>(new_keys)
    s = MatMul(q, k)
    p = Softmax(s)
    y = MatMul(p, new_values)
}""")
CARRY = {"new_keys": "keys", "new_values": "values"}
SUM = parse("(float[n] x, float[n] total) => (y, next) { next = Add(total, x) y = Neg(next) }")


@pytest.mark.parametrize("optimize", [True, False])
def test_a_cache_grows_in_place_and_matches_plain_runs(optimize, tmp_path):
    bbrt.compile(ATTENTION, optimize=optimize).save(tmp_path / "m.bbrt")
    model = bbrt.load(tmp_path / "m.bbrt")
    stream, state = model.stream(CARRY), dict.fromkeys(CARRY.values(), normal(2, 3, 0, 8))
    assert stream.in_place == ["keys", "values"]
    for step, tokens in enumerate([3, 1, 1, 15, 1, 40, 1]):
        feed = {"x": normal(2, tokens, 3, 8, seed=step)}
        y, *cache = model.run(feed | state).values()
        assert_close(y, peer(ATTENTION, feed | state)[0])
        assert_array_equal(stream.run(feed)["y"], y)
        state = dict(zip(state, cache))
        np.testing.assert_equal(stream.state, state)


def test_a_step_allocates_nothing_for_the_cache():
    cache, feed = normal(1, 3, 1000, 8), {"x": normal(1, 1, 3, 8)}
    stream = bbrt.compile(ATTENTION).stream(CARRY, {"keys": cache, "values": cache})
    stream.run(feed)
    tracemalloc.start()
    for _ in range(20):
        stream.run(feed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < cache.nbytes / 10


def test_reset_goes_back_and_streams_are_independent():
    model, cache, feed = bbrt.compile(ATTENTION), normal(1, 3, 2, 8), {"x": normal(1, 1, 3, 8)}
    stream = model.stream(CARRY, {"keys": cache, "values": cache})
    cache[...] = 0
    first, saved, twin = stream.run(feed), stream.state, pickle.loads(pickle.dumps(stream))
    second = stream.run(feed)
    np.testing.assert_equal(twin.run(feed), second)
    stream.reset()
    np.testing.assert_equal(stream.run(feed), first)
    stream.run({"x": normal(1, 5, 3, 8)})
    stream.reset(saved)
    np.testing.assert_equal(stream.run(feed), second)
    assert_array_equal(stream.state["keys"][:, :, :2], normal(1, 3, 2, 8))


def test_a_state_of_fixed_size_starts_as_zeros():
    stream = bbrt.compile(SUM).stream({"next": "total"})
    assert [stream.run({"x": [1, 2]})["y"].tolist() for _ in range(2)] == [[-1, -2], [-2, -4]]
    assert stream.in_place == [] and list(stream.run({"x": [1, 2]})) == ["y"]


def test_a_cache_that_is_carried_crosswise_or_prepended_to_is_copied():
    body = "(float[1] x, float[m] a, float[n] b) => (c, d) { c = Concat<axis=0>(a, x) d = Concat<axis=0>(x, b) }"
    model = bbrt.compile(parse(body))
    for carry, in_place, a in (({"c": "a", "d": "b"}, ["a"], [1, 2, 3]), ({"c": "b", "d": "a"}, [], [3, 1, 2])):
        stream = model.stream(carry, {"a": [], "b": []})
        for x in (1, 2, 3):
            stream.run({"x": [x]})
        assert (stream.in_place, stream.state["a"].tolist()) == (in_place, a)


def test_a_failed_call_leaves_the_state():
    body = "(float[1] x, int64 i, float[n] seen) => (y, all) { all = Concat<axis=0>(seen, x) y = Gather(all, i) }"
    stream = bbrt.compile(parse(body)).stream({"all": "seen"})
    stream.run({"x": [1], "i": 0})
    with pytest.raises(bbrt.RunError):
        stream.run({"x": [2], "i": 5})
    assert stream.run({"x": [3], "i": 1}) == {"y": 3} and stream.state["seen"].tolist() == [1, 3]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda model: model.stream(["next"]), "carry must be a dict"),
        (lambda model: model.stream({"total": "next"}), "unknown output 'total'"),
        (lambda model: model.stream({"next": "sum"}), "unknown input 'sum'"),
        (lambda model: model.stream({"next": "total", "y": "total"}), "'total' twice"),
        (lambda model: model.stream({"next": "total"}, {"x": [0]}), "'x' is not a carried input"),
        (lambda model: model.stream({"next": "total"}, {"total": [[0]]}), "'total'.*found shape"),
        (lambda model: model.stream({"next": "total"}).run({"x": [0], "total": [0]}), "carries input 'total'"),
        (lambda model: model.stream({"next": "total"}).run({"x": [0]}, ["next"]), "carries output 'next'"),
        (lambda model: model.stream({"next": "total", "y": "x"}).run({}), "give it in initial"),
        (lambda _: bbrt.compile(sketch("float[n] x", "y = Shape(x)")).stream({"y": "x"}), "cannot be carried"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(bbrt.InputError, match=message):
        call(bbrt.compile(SUM))
