import tracemalloc
from types import MappingProxyType

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sketches import sketch

import bbrt

X, I = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1, 0])  # noqa: E741
FEED = {"x": X, "z": X, "i": I}


@pytest.fixture(scope="module")
def model():
    body = "s = Add(x, z) [pick] y = Gather(s, i)"
    return bbrt.compile(sketch("float[n,3] x, float[n,3] z, int64[k] i", body))


class Exported:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        X.astype(">f4"),
        X.astype(np.float64),
        X.astype(np.float16),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3),
        [[0, 1, 2], [3, 4, 5]],
        memoryview(X),
        Exported(),
    ],
)
def test_inputs_of_any_form(model, x):
    assert_array_equal(model(x, i=I.astype(np.uint8), z=X), 2 * X[I], strict=True)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda model: model(X, X), bbrt.InputError, "missing input 'i'"),
        (lambda model: model.run(FEED | {"q": X}), bbrt.InputError, "unknown input 'q'"),
        (lambda model: model.run({"x": X, "z": X, "j": I}), bbrt.InputError, "unknown input 'j'; missing input 'i'"),
        (lambda model: model.run([X, X, I]), bbrt.InputError, "dict.*found list"),
        (lambda model: model(X, X, I, I), bbrt.InputError, "4 inputs"),
        (lambda model: model(X, X, I, x=X), bbrt.InputError, "'x' was given both"),
        (lambda model: model(X[0], X, I), bbrt.InputError, r"'x'.*found shape \[3\]"),
        (lambda model: model(X, X.T, I), bbrt.InputError, r"'z'.*found shape \[3, 2\]"),
        (lambda model: model(X.astype(np.uint8), X, I), bbrt.InputError, "'x'.*found uint8"),
        (lambda model: model(X, X, I.astype(float)), bbrt.InputError, "'i'.*found float64"),
        (lambda model: model(X, X, [0.5]), bbrt.InputError, "'i'.*0.5"),
        (lambda model: model(X, X, np.array([2**63], np.uint64)), bbrt.InputError, "'i'.*cannot hold"),
        (lambda model: model(None, X, I), bbrt.InputError, "'x'.*NoneType"),
        (lambda model: model([[1], [2, 3]], X, I), bbrt.InputError, "'x' cannot be read"),
        (lambda model: model([["a"] * 3], X, I), bbrt.InputError, "'x'"),
        (lambda model: model(X, X, np.broadcast_to(np.int8(0), 2**40)), bbrt.InputError, "'i'.*at most"),
        (lambda model: model(X, np.ones((5, 3)), I), bbrt.InputError, "(?=.*'x')(?=.*'z')(?=.*2)(?=.*5)"),
        (lambda model: model(X, X, [2]), bbrt.RunError, "pick.*2"),
        (lambda model: model.run(FEED, outputs=["s"]), bbrt.InputError, "unknown output 's'"),
        (lambda model: model.run(FEED, outputs="y"), bbrt.InputError, "list of output names"),
        (lambda model: model.run(FEED, outputs=[["y"]]), bbrt.InputError, "unknown output"),
        (lambda model: model.run(FEED, out=[X]), bbrt.InputError, "out must be a dict"),
        (lambda model: model.run(FEED, out={"q": X}), bbrt.InputError, "unknown output 'q'"),
        (lambda model: model.run(FEED, out={"y": X[:1].copy()}), bbrt.InputError, r"found float32\[1, 3\]"),
        (lambda model: model.run(FEED, out={"y": np.zeros((2, 3))}), bbrt.InputError, "found float64"),
        (lambda model: model.run(FEED, out={"y": X.copy("F")}), bbrt.InputError, "not contiguous"),
        (lambda model: model.run(FEED, timeout=float("nan")), bbrt.InputError, "timeout"),
        (lambda model: model.profile(FEED, repeats=0), bbrt.InputError, "repeats"),
    ],
)
def test_bad_input_is_named_and_harmless(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)
    assert_array_equal(model(X, X, I), 2 * X[I])


def test_one_error_lists_every_unsupported_operator():
    proto = sketch("float[n] x", "a = Relu(x) y = Relu(a)")
    proto.graph.node[0].op_type, proto.graph.node[1].op_type = "Frobnicate", "Twiddle"
    with pytest.raises(bbrt.ModelError, match=r"(?s)Frobnicate.*Twiddle"):
        bbrt.load(proto)


def test_any_mapping_and_any_iterable_of_names(model):
    assert list(model.run(MappingProxyType(FEED), outputs=iter(["y"]))) == ["y"]


def test_an_initializer_that_is_an_input_is_optional():
    model = bbrt.compile(sketch("float[2,3] x, float[3] b", "y = Add(x, b)", {"b": X[1]}))
    assert [port.name for port in model.inputs] == ["x"]
    assert_array_equal(model(X, b=X[0]), X + X[0])
    assert_array_equal(model(X), X + X[1])


def test_out_allocates_no_array():
    model, x = bbrt.compile(sketch("float[n] x", "y = Neg(x)")), np.ones(100_000, np.float32)
    feed, out = {"x": x}, {"y": np.zeros_like(x)}
    model.run(feed, out=out)
    tracemalloc.start()
    result = model.run(feed, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 and result["y"] is out["y"] and (out["y"] == -1).all()


def test_out_may_be_an_input_but_not_another_output():
    x = np.arange(2500, dtype=np.float32).reshape(50, 50)
    expected = x.T.copy()
    bbrt.compile(sketch("float[n,n] x", "y = Transpose(x)")).run({"x": x}, out={"y": x})
    assert_array_equal(x, expected)
    halves, buffer = bbrt.compile(sketch("float[4] x", "a, b = Split<num_outputs=2>(x)")), np.zeros(4, np.float32)
    halves.run({"x": [1, 2, 3, 4]}, out={"a": buffer[2:], "b": buffer[:2]})
    assert buffer.tolist() == [3, 4, 1, 2]
    with pytest.raises(bbrt.InputError, match="overlap"):
        halves.run({"x": [1, 2, 3, 4]}, out={"a": buffer[1:3], "b": buffer[:2]})
