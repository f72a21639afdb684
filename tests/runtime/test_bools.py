"""A bool is true whatever byte but zero it is stored as. Pillow's masks hold 255."""

import numpy as np
import onnx
import pytest
from PIL import Image
from support import parse, single, with_constants

import bbrt

STORED = np.resize(np.uint8([0, 255, 1, 2, 128, 0, 64]), (3, 101))
MASK, PLAIN = STORED.view(bool), STORED != 0


def uses(mask):
    other = np.resize([True, False, True], PLAIN.shape)
    casts = [mask.astype(dtype) for dtype in (np.uint8, np.int8, np.int64, np.float32)]
    logic = [~mask, mask & other, mask ^ other, mask == other, mask > other, np.where(mask, 2.0, 3.0)]
    return [*casts, *logic, mask.sum(0), mask.all(0), mask.cumsum(1), mask.argmax(1), np.stack(np.nonzero(mask)), mask]


def assert_plain(results):
    assert [result.tobytes() for result in results] == [expected.tobytes() for expected in uses(PLAIN)]


def test_inputs():
    model, before = bbrt.compile(bbrt.trace(uses, bbrt.boolean["h", "w"])), STORED.copy()
    for mask in MASK, np.asfortranarray(MASK), np.asarray(Image.fromarray(PLAIN)), list(MASK):
        assert_plain(model(mask))
    np.testing.assert_array_equal(STORED, before)


@pytest.mark.parametrize("size", [1, 15, 16, 17, 1000])
def test_one_odd_byte_is_found_anywhere(size):
    count = bbrt.jit(np.sum)
    for place in {0, size // 2, size - 1}:
        stored = np.ones(size, np.uint8)
        stored[place] = 2
        assert count(stored.view(bool)) == size


def test_constants_and_slots():
    assert_plain(bbrt.jit(lambda: uses(bbrt.asarray(MASK)))())
    assert_plain(bbrt.jit(lambda: uses(bbrt.op.BitCast(STORED, to=np.bool_)))())
    for returns in bbrt.boolean[3, 101], bbrt.boolean["h", "w"]:
        proto = bbrt.trace(lambda returns=returns: uses(bbrt.Slot("mask", returns)()))
        assert_plain(bbrt.compile(proto, bind={"mask": lambda: MASK})())


def test_initializers_sequences_and_streams():
    proto, _ = single("Cast", [MASK], constants=[0], to=onnx.TensorProto.UINT8)
    np.testing.assert_array_equal(bbrt.compile(proto)(), PLAIN)
    text = "(seq(bool[h, w]) masks) => (y) { mask = SequenceAt(masks, first) y = Cast<to = 2>(mask) }"
    np.testing.assert_array_equal(bbrt.compile(with_constants(parse(text), first=0))([MASK]), PLAIN)
    model = bbrt.compile(parse("(bool[3, 101] old) => (new, y) { new = Not(old) y = Cast<to = 2>(old) }"))
    np.testing.assert_array_equal(model.stream({"new": "old"}, {"old": MASK}).run({})["y"], PLAIN)


def test_a_message():
    def program(mask):
        with bbrt.Role("a"):
            mask = bbrt.send("mask", mask, to=(receiver := bbrt.Role("b")))
        with receiver:
            return mask.sum()

    simulation = bbrt.Simulation.of(bbrt.partition(bbrt.trace(program, PLAIN)))
    simulation.nodes["a"].invoke(MASK)
    assert simulation.run(1)[0].value == PLAIN.sum()
