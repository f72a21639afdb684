import numpy as np
import pytest
from sketches import sketch
from support import check, normal

import bbrt

# Each makes the next `w` of a carried `v`, along AXIS. `p` is new in each iteration, and `x` is the first value.
GROWING = {
    "at the end": "w = Concat<axis=AXIS>(v, p)",
    "at the start": "w = Concat<axis=AXIS>(p, v)",
    "at both ends": "w = Concat<axis=AXIS>(x, p, v, p)",
    "in two steps": "u = Concat<axis=AXIS>(v, p) w = Concat<axis=AXIS>(u, x)",
    "by its own last part": "t = Slice(v, last, end, axes) u = Add(t, f) w = Concat<axis=AXIS>(v, u)",
    "by what the data decides": """m = Mod(i, three) k = Reshape(m, one) u = Slice(p, zero, k, axes)
        w = Concat<axis=AXIS>(v, u)""",
    "by a branch's result": """m = Mod(i, three) b = Cast<to=9>(m)
        u = If(b) <then_branch = a () => (r) { r = Neg(p) }, else_branch = e () => (s) { s = Abs(p) }>
        w = Concat<axis=AXIS>(u, v)""",
    "by a transposed part": """t = Transpose<perm=[2,1,0]>(p) r = Relu(t) u = Transpose<perm=[2,1,0]>(r)
        w = Concat<axis=AXIS>(v, u)""",
    "while transposed": """t = Transpose<perm=[1,2,0]>(v) r = Transpose<perm=[1,2,0]>(p)
        u = Concat<axis=TURNED>(t, r) w = Transpose<perm=[2,0,1]>(u)""",
}
COPIED = {
    "changed": "u = Neg(v) w = Concat<axis=AXIS>(u, p)",
    "as a window": "u = Slice(v, window, end, axes) w = Concat<axis=AXIS>(u, p)",
    "on some iterations": """m = Mod(i, three) b = Cast<to=9>(m) w = If(b)
        <then_branch = a () => (r) { r = Concat<axis=AXIS>(v, p) }, else_branch = e () => (s) { s = Identity(v) }>""",
    "by an inner loop": """w = Loop(m3, "", v) <body = inner (int64 j, bool e, float[?,?,?] a)
        => (bool g, float[?,?,?] r) { g = Identity(e) r = Concat<axis=AXIS>(a, p) }>""",
}


def growing(step, axis, item="z = Identity(f)"):
    body = f"""y, items = Loop(n, "", x) <body = b (int64 i, bool c, float[?,?,?] v) => (bool d, float[?,?,?] w, z) {{
        d = Identity(c) f = Cast<to=1>(i) p = Add(x, f) {step} {item} }}>"""
    vectors = {"last": -1, "window": -5, "end": 2**62, "axes": axis, "zero": 0, "one": 1}
    constants = {name: np.int64([number]) for name, number in vectors.items()} | {"three": 3, "m3": 3}
    return sketch(
        "float[a,b,c] x, int64 n", body.replace("AXIS", str(axis)).replace("TURNED", str((axis + 2) % 3)), constants
    )


def feed(trips, *shape):
    return {"x": normal(*shape), "n": np.array(trips)}


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("kind", GROWING | COPIED)
def test_values(kind, axis):
    reads_both = "e1 = ReduceMax<keepdims=0>(v) e2 = Softmax(w) e3 = ReduceMin<keepdims=0>(e2) z = Add(e1, e3)"
    proto = growing((GROWING | COPIED)[kind], axis, reads_both)
    check(proto, feed(40, 2, 3, 4), feed(1, 5, 1, 2), feed(9, 7, 30, 20), feed(3, 1, 1, 1), feed(0, 2, 3, 4))


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("kind", GROWING)
def test_bytes_moved_and_held_are_in_proportion_to_the_result(kind, axis):
    model, inputs = bbrt.compile(growing(GROWING[kind], axis), threads=1), feed(1000, 4, 4, 4)
    size = model.run(inputs)["y"].nbytes
    assert (
        sum(moved for _, _, moved in model.measure(model.values_of(inputs))) < 30 * size
    )  # copying each time would be 1,000
    assert model.scratch_bytes < 5 * size


def test_a_value_that_must_be_rewritten_is_written_once_an_iteration():
    model, inputs = bbrt.compile(growing(COPIED["changed"], 0), threads=1), feed(200, 4, 4, 4)
    size = model.run(inputs)["y"].nbytes
    assert (
        sum(moved for _, _, moved in model.measure(model.values_of(inputs))) < 1.1 * 200 * size
    )  # half its size, read and written
    assert model.scratch_bytes < 4 * size


def test_other_carried_values_may_be_parts_of_a_growing_one():
    body = """y, old, new, twice = Loop(n, "", x, x, x, x) <body = b (int64 i, bool c, float[?,?] v, float[?,?] o,
        float[?,?] p, float[?,?] t) => (bool d, float[?,?] w, float[?,?] o2, float[?,?] p2, float[?,?] t2) {
        d = Identity(c) p2 = Sin(p) w = Concat<axis=1>(v, p2) o2 = Identity(v) t2 = Concat<axis=1>(w, x) }>"""
    check(sketch("float[a,b] x, int64 n", body), feed(20, 3, 2), feed(0, 3, 2), feed(2, 1, 50), feed(5, 2, 0))


def test_a_value_may_double_or_start_empty():
    body = """y, z = Loop(n, "", x, none) <body = b (int64 i, bool c, float[?] v, float[?] u)
        => (bool d, float[?] w, float[?] t) { d = Identity(c) w = Concat<axis=0>(v, v) t = Concat<axis=0>(u, v) }>"""
    check(sketch("float[a] x, int64 n", body, {"none": np.float32([])}), feed(9, 3), feed(0, 3), feed(2, 100))
