import numpy as np
import pytest
from onnx import helper
from support import parse

import bbrt
import bbrt.backend

X = np.float32([1, -2])


@pytest.mark.parametrize("inputs", [X, [X], (X,), {"x": X}])
def test_outputs_come_by_position_and_by_name(inputs):
    results = bbrt.backend.run_model(parse("(float[2] x) => (y, z) { y = Relu(x)\n z = Neg(x) }"), inputs)
    np.testing.assert_array_equal(results, [[1, 0], [-1, 2]])
    assert results["z"] is results[1]


def test_run_node():
    old = helper.make_node("Clip", ["x"], ["y"], min=0.5)
    np.testing.assert_array_equal(bbrt.backend.run_node(old, [X], opset_version=6), [[1, 0.5]])
    new = helper.make_node("Clip", ["x", "", "top"], ["y"])
    np.testing.assert_array_equal(bbrt.backend.run_node(new, [X, np.float32(0)]), [[0, -2]])
    assert bbrt.backend.run_node(helper.make_node("SequenceLength", ["s"], ["n"]), [[X, X[:1]]])["n"] == 2


def test_mistakes():
    model = parse("(float[2] x) => (y) { y = Relu(x) }")
    assert bbrt.backend.supports_device("CPU") and not bbrt.backend.is_compatible(model, "CUDA")
    with pytest.raises(bbrt.ModelError, match="not 'CUDA'"):
        bbrt.backend.prepare(model, "CUDA")
    with pytest.raises(bbrt.InputError, match="2 inputs were given, but the model takes 1"):
        bbrt.backend.prepare(model).run([X, X])
