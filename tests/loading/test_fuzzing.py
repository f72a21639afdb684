import random
import struct
from contextlib import suppress

import pytest
from damage import REFUSALS, change_bytes, change_numbers, change_onnx, contents_of, examples, survives

import bbrt

EXAMPLES = pytest.mark.parametrize(
    "proto, feed", list(examples()), ids=["product", "sizes", "loop", "branch", "filters", "layers"]
)


@EXAMPLES
def test_damaged_op_lists_run_or_are_refused(proto, feed):
    program = bbrt.compile(proto).program
    assert survives(contents_of(program), feed)
    files = (contents_of(change_numbers(program, random.Random(seed))) for seed in range(400))
    assert 0 < sum(survives(data, feed) for data in files) < 400


@EXAMPLES
def test_damaged_encodings_run_or_are_refused(proto, feed):
    data = contents_of(bbrt.compile(proto).program)
    assert 0 < sum(survives(change_bytes(data, random.Random(seed)), feed) for seed in range(400)) < 400


def test_damaged_graphs_compile_or_are_refused(dense, tmp_path):
    bbrt.compile(dense[0]).save(tmp_path / "m.bbrt")
    data, compiled = (tmp_path / "m.bbrt").read_bytes(), 0
    for seed in range(300):
        with suppress(*REFUSALS):
            bbrt.compile(change_bytes(data, random.Random(seed), *struct.unpack_from("<QQ", data, 40)))
            compiled += 1
    assert 0 < compiled < 300


@EXAMPLES
def test_damaged_onnx_runs_or_is_refused(proto, feed):
    data = proto.SerializeToString()
    assert 0 < sum(survives(change_onnx(data, random.Random(seed)), feed) for seed in range(200)) < 200
