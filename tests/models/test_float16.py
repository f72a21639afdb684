"""Models that ONNX Runtime's own converter has turned to float16."""

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16
from support import kernels_of

import bbrt
from benchmarks import feeds
from benchmarks.exports import TOKEN_AXES, export
from benchmarks.sources import cached, minilm

pytestmark = pytest.mark.models


@cached
def t5_encoder(path):
    import transformers

    network = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    axes = {"input_ids": TOKEN_AXES, "attention_mask": TOKEN_AXES}
    export(path, network, lambda ids, mask: network(ids, mask)[0], feeds.tokens(2, [9]), axes, ["hidden"])


def work_of(model):
    """Its kernels, apart from chains, which do the casts. float16 weights have a product of their own."""
    names = [name.replace("block_quantized", "dense") for name in kernels_of(model)]
    return [name for name in names if name != "elementwise.chain"]


@pytest.mark.parametrize("keep_io_types", [True, False])
@pytest.mark.parametrize("source", [t5_encoder, minilm], ids=["t5_encoder", "minilm"])
def test_converted(source, keep_io_types, check_model, tmp_path):
    path = tmp_path / "halves.onnx"
    onnx.save(convert_float_to_float16(onnx.load(source()), keep_io_types=keep_io_types), path)
    examples = [feeds.tokens(*size, types=source is minilm)()[0] for size in [(1, [16]), (3, [70])]]
    examples[1]["attention_mask"][1, 40:] = 0
    check_model(path, examples)
    halves, floats = bbrt.compile(path), bbrt.compile(source())
    assert np.abs(halves(**examples[0])).max() > 0.1
    assert work_of(halves) == work_of(floats)
    assert sum(array.nbytes for array in halves.program.constants) < 1.05 * path.stat().st_size
