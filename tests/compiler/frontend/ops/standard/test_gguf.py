import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import single

import bbrt
from bbrt.compiler.frontend.ops.standard.gguf import FORMATS


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_blocks_decode_as_the_reference_does(name):
    elements, fields, _ = FORMATS[name]
    x = np.random.default_rng(0).integers(0, 256, 60 * sum(fields), np.uint8)
    attributes = {"opset": 29, "format": f"gguf:{name}", "shape": [30, 2 * elements]}
    model, feed = single("DequantizePacked", [x], **attributes)
    (expected,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_array_equal(bbrt.compile(model)(x), expected)
    folded = bbrt.compile(single("DequantizePacked", [x], (0,), **attributes)[0])
    np.testing.assert_array_equal(folded(), expected)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("iq2_xs", [256], "not among those supported"), ("q4_0", [31], "whole blocks"), ("q4_0", [64], "18 and 36")],
)
def test_what_cannot_be_decoded_is_named(name, shape, message):
    model, _ = single("DequantizePacked", [np.zeros(18, np.uint8)], opset=29, format=f"gguf:{name}", shape=shape)
    with pytest.raises(bbrt.ModelError, match=message):
        bbrt.compile(model)
