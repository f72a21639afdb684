import random
import tracemalloc

import numpy as np
import pytest
from onnx_cases import assert_matches
from support import check, kernels_of, normal, parse

import bbrt
from bbrt.runtime.containers import Items


def test_items_behave_like_lists_that_never_change():
    generator = random.Random(0)
    versions = [(Items([]), [])]
    for number in range(2000):
        items, expected = generator.choice(versions[-3:])
        place = generator.choice([0, len(expected), len(expected), generator.randint(0, len(expected))])
        if expected and generator.random() < 0.45:
            place = min(place, len(expected) - 1)
            versions.append((items.erased(place), expected[:place] + expected[place + 1 :]))
        else:
            versions.append((items.inserted(place, number), [*expected[:place], number, *expected[place:]]))
    assert all(list(items) == expected and len(items) == len(expected) for items, expected in versions)


def test_appending_shares_the_list():
    first = Items([0])
    assert first.inserted(1, 1).inserted(2, 2).erased(0).store is first.store


def test_a_sequence_with_known_items_leaves_no_host_instruction():
    model = parse("""(float[n,3] x) => (y, z, count) <int64 last = {-1}, int64 one = {1}> {
        parts = SplitToSequence<axis=1, keepdims=0>(x)
        y = SequenceAt(parts, last)
        fewer = SequenceErase(parts, one)
        t = Neg(y)
        more = SequenceInsert(fewer, t, last)
        z = ConcatFromSequence<axis=-1, new_axis=1>(more)
        count = SequenceLength(fewer)
    }""")
    assert "host" not in kernels_of(check(model, {"x": normal(4, 3)}))


def test_positions_and_sizes_that_arrive_at_run_time():
    model = parse("""(float[n,2] x, int64 step, int64 p) => (y, z, count) {
        parts = SplitToSequence(x, step)
        y = SequenceAt(parts, p)
        fewer = SequenceErase(parts)
        more = SequenceInsert(fewer, x, p)
        z = ConcatFromSequence<axis=0>(more)
        count = SequenceLength(more)
    }""")
    feeds = [{"x": normal(n, 2), "step": np.array(step), "p": np.array(p)} for n, step, p in [(7, 3, 2), (9, 2, -3)]]
    compiled = check(model, *feeds)
    with pytest.raises(bbrt.RunError, match=r"SequenceAt.*position 3 is out of range for a sequence of 3"):
        compiled(normal(7, 2), 3, 3)
    with pytest.raises(bbrt.RunError, match="size 7 cannot be split by 0"):
        compiled(normal(7, 2), 0, 0)


def test_a_loop_fills_a_sequence_with_tensors_that_grow():
    model = parse("""(int64 n, float[1] x) => (y) {
        empty = SequenceEmpty()
        filled, last = Loop(n, "", empty, x) <body = b (int64 i, bool c, seq(float[?]) s, float[?] v) => (d, t, w) {
            d = Identity(c)
            t = SequenceInsert(s, v)
            w = Concat<axis=0>(v, x)
        }>
        y = ConcatFromSequence<axis=0>(filled)
    }""")
    compiled = check(model, {"n": 40, "x": [2]}, expected=[np.full(820, 2, np.float32)])
    with pytest.raises(bbrt.RunError, match="the sequence is empty"):
        compiled(0, [2])


def test_a_loop_lets_go_of_the_objects_that_it_has_done_with():
    model = parse("""(int64 n, float[k] x, seq(float[?]) kept) => (y, z) <int64 zero = {0}> {
        start = SequenceConstruct(x)
        early = SequenceInsert(kept, x)
        y = Loop(n, "", start) <body = b (int64 i, bool c, seq(float[?]) s) => (d, t) {
            d = Identity(c)
            v = SequenceAt(s, zero)
            w = Add(v, x)
            longer = SequenceInsert(s, w)
            t = SequenceErase(longer, zero)
        }>
        z = SequenceErase(early, zero)
    }""")
    compiled, x = bbrt.compile(model), np.ones(25_000, np.float32)
    tracemalloc.start()
    results = compiled(300, x, [x[:2]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_matches(list(results), [[x * 301], [x]])
    assert peak < 30 * x.nbytes


def test_sequences_and_optionals_pass_through_if():
    model = parse("""(bool c, optional(float[n]) x) => (y, present) {
        present = OptionalHasElement(x)
        y = If(c) <then_branch = a () => (r) { v = OptionalGetElement(x)\n r = SequenceConstruct(v, v) },
                   else_branch = b () => (s) { s = SequenceEmpty() }>
    }""")
    compiled = bbrt.compile(model)
    assert repr(compiled.inputs[1]) == "'x': optional(float32[?])"
    assert repr(compiled.outputs[0]) == "'y': sequence(float32[?])"
    assert_matches(list(compiled(True, [1, 2])), [[np.float32([1, 2])] * 2, np.array(True)])
    assert_matches(list(compiled(False, None)), [[], np.array(False)])
    with pytest.raises(bbrt.RunError, match="the optional is empty"):
        compiled(True, None)


def test_sequence_map():
    model = parse("""(seq(float[?]) a, seq(float[?]) b, float k) => (sums, sizes) {
        sums, sizes = SequenceMap(a, b) <body = f (float[?] u, float[?] v) => (w, s) {
            t = Mul(v, k)
            w = Add(u, t)
            s = Size(u)
        }>
    }""")
    compiled = bbrt.compile(model)
    expected = [[np.float32([21, 22]), np.float32([43])], [np.array(2), np.array(1)]]
    assert_matches(list(compiled([[1, 2], [3]], [[2], [4]], 10)), expected)
    assert compiled([], [], 1) == ([], [])
    with pytest.raises(bbrt.RunError, match="lengths must be equal, but are 1 and 0"):
        compiled([[1]], [], 1)


def test_tensors_of_different_ranks_can_be_held_and_picked_at_run_time():
    text = "(float[2] a, float b, int64 p) => (y) {{ s = SequenceConstruct(a, b)\n y = {} }}"
    assert_matches(bbrt.compile(parse(text.format("SequenceErase(s, p)")))([1, 2], 3, 0), [np.array(3, np.float32)])
    picking = bbrt.compile(parse(text.format("SequenceAt(s, p)")))
    assert [picking([1, 2], 3, position).tolist() for position in (0, 1)] == [[1, 2], 3]


def test_outputs_belong_to_the_caller():
    model = parse("""(seq(float[?]) s, map(int64, float) m) => (a, b, n) <float[1] w = {5}> {
        a = SequenceInsert(s, w)
        b = SequenceInsert(a, w)
        n = Identity(m)
    }""")
    compiled, x, entries = bbrt.compile(model), np.float32([1]), {1: 0.5}
    given = [x, x]
    for _ in range(2):
        a, b, n = compiled(given, entries)
        for item in a + b:
            item += 1
        assert np.ravel(a + b).tolist() == [2, 2, 6, 2, 2, 6, 6]
        assert n == entries and n is not entries and len(given) == 2 and x == 1


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("seq(float[?])", np.zeros((2, 2), np.float32), r"'x': sequence\(float32\[\?\]\), found ndarray"),
        ("seq(float[?])", None, "found NoneType"),
        ("seq(float[?])", [[1.0], np.int8([1])], r"'x\[1\]'.*found int8"),
        ("seq(float[?])", [[[1.0]]], r"'x\[0\]'.*found shape \[1, 1\]"),
        ("seq(string[?])", [[b"a"]], "of type bytes"),
        ("optional(seq(int64[?]))", [[0.5]], "the value 0.5"),
        ("map(int64, float)", [(1, 2.0)], r"map\(int64, float32.*found list"),
        ("map(int64, float)", {"a": 1.0}, r"x.keys\(\)"),
        ("map(string, float)", {"a": None}, r"x.values\(\)"),
        ("map(string, float)", {"a": [1.0, 2.0]}, "not single elements"),
    ],
)
def test_inputs_are_checked(kind, value, message):
    with pytest.raises(bbrt.InputError, match=message):
        bbrt.compile(parse(f"({kind} x) => (y) {{ y = Identity(x) }}"))(value)
