import numpy as np
import pytest
from sketches import sketch

import bbrt
import bbrt.ort

SCALED = sketch("float[n] x, int64 rate", "r = Cast<to=1>(rate) y = Mul(x, r)")
X = np.array([1, 2], np.float32)


@pytest.mark.parametrize("rate", [np.array([3]), np.array([[3]], np.int32), np.arange(9)[3::9], [3]])
def test_a_scalar_input_takes_any_array_of_one_element(rate):
    model, feed = bbrt.compile(SCALED), {"x": X, "rate": rate}
    assert model(X, rate).tolist() == model(X, rate=rate).tolist() == model.run(feed)["y"].tolist() == [3, 6]
    assert bbrt.ort.InferenceSession(SCALED.SerializeToString()).run(None, feed)[0].tolist() == [3, 6]


def test_a_stream_takes_one_as_an_input_or_as_its_state():
    model = bbrt.compile(sketch("int64 total, int64 step", "sum = Add(total, step)"))
    stream = model.stream({"sum": "total"}, {"total": np.array([10])})
    for _ in range(2):
        stream.run({"step": np.array([3])})
    assert stream.state["total"].tolist() == 16


def test_a_scalar_string_takes_one_too():
    assert bbrt.compile(sketch("string x", "y = Identity(x)"))(np.array(["a"], object)).tolist() == "a"


@pytest.mark.parametrize("rate", [np.array([3, 3]), np.zeros(0, np.int64)])
def test_other_counts_are_refused(rate):
    with pytest.raises(bbrt.InputError, match=r"expected input 'rate': int64\[\], found shape"):
        bbrt.compile(SCALED)(X, rate)
