import itertools

import numpy as np
import pytest
from support import check, kernels_of, normal, parse

import bbrt

BODY = """body = f (float[3] s, float[3] u, float[3] v) => (float[3] t, float[3] w, float[3] k) {
    p = Mul(s, u)
    t = Add(p, v)
    w = Sub(t, bias)
    k = Identity(u)
}"""
PORTS = "float[3] bias, float[3] start, float[n,3] a, float[3,m] b"


def scan(attributes):
    node = f"Scan<num_scan_inputs=2, scan_input_axes=[0,-1], {attributes}, {BODY}>(start, a, b)"
    return parse(f"({PORTS}) => (last, y, z) {{ last, y, z = {node} }}")


def feed(length):
    return {"bias": normal(3), "start": normal(3, seed=1), "a": normal(length, 3), "b": normal(3, length)}


@pytest.mark.parametrize(("first", "second", "axis"), list(itertools.product([0, 1], [0, 1], [0, -1])))
def test_directions_and_axes(first, second, axis):
    directions = f"scan_input_directions=[{first},{second}], scan_output_directions=[{second},{1 - first}]"
    compiled = check(scan(f"{directions}, scan_output_axes=[{axis},1]"), feed(5), feed(1))
    assert "host" not in kernels_of(compiled)
    last, y, z = compiled(**feed(0))
    assert (last == feed(0)["start"]).all() and y.shape == ((3, 0) if axis else (0, 3)) and z.shape == (3, 0)


def test_mistakes():
    with pytest.raises(bbrt.InputError, match="lengths of the scanned axes must be equal, but are 2 and 3"):
        bbrt.compile(scan("scan_output_axes=[0,0]")).run(feed(2) | {"b": normal(3, 3)})
    with pytest.raises(bbrt.ModelError, match="1 output axes for 2 values"):
        bbrt.compile(scan("scan_output_axes=[0]"))


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_batches_in_opset_8(lengths):
    ports = "float[3] bias, int64[k] lengths, float[k,3] start, float[k,n,3] a, float[k,n,3] b"
    node = f"Scan<num_scan_inputs=2, directions=[0,1], {BODY}>({lengths}, start, a, b)"
    model = parse(f"({ports}) => (last, y, z) {{ last, y, z = {node} }}", opset=8)
    given = {"bias": normal(3), "lengths": np.int64([2, 4, 1]), "start": normal(3, 3), "a": normal(3, 4, 3)}
    given["b"] = normal(3, 4, 3, seed=1)
    compiled = check(model, given)
    assert "host" not in kernels_of(compiled)
    if lengths == "lengths":
        with pytest.raises(bbrt.RunError, match="length is 5, but its axis has 4"):
            compiled.run(given | {"lengths": [1, 5, 1]})
