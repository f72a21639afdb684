import random
import struct
from contextlib import suppress

import pytest
from damage import change_bytes, change_numbers, contents_of, examples, survives

import bbrt

EXAMPLES = pytest.mark.parametrize("proto, feed", list(examples()), ids=["product", "sizes", "loop", "branch"])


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


def test_damaged_origins_compile_or_are_refused(dense, tmp_path):
    bbrt.compile(dense[0]).save(tmp_path / "m.bbrt")
    data, compiled = (tmp_path / "m.bbrt").read_bytes(), 0
    for seed in range(300):
        with suppress(bbrt.Error):
            bbrt.compile(change_bytes(data, random.Random(seed), *struct.unpack_from("<QQ", data, 40)))
            compiled += 1
    assert 0 < compiled < 300


@EXAMPLES
def test_damaged_onnx_runs_or_is_refused(proto, feed):
    original, ran = proto.SerializeToString(), 0
    weights = range(start := original.index(b"\0\0\x80\x3f" * 320), start + 1280)
    positions = [position for position in range(len(original)) if position not in weights]
    for seed in range(200):
        generator, data = random.Random(seed), bytearray(original)
        position = generator.choice(positions)
        data[position] = generator.choice([data[position] ^ 1, generator.randrange(16), generator.randrange(256)])
        ran += survives(data, feed)
    assert 0 < ran < 200
