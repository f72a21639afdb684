import numpy as np
import pytest
from support import check, kernels_of, normal, parse, with_constants

import bbrt

CONDITIONS = [np.array(True), np.array(False), np.array(True)]


def test_if_captures_outer_values():
    model = parse("""(bool c, float[n,3] x) => (y) {
        t = Relu(x)
        u = If(c) <then_branch = a () => (r) { r = Add(t, x) }, else_branch = b () => (s) { s = Neg(t) }>
        y = Mul(u, t)
    }""")
    check(model, *({"c": c, "x": normal(n, 3)} for c in CONDITIONS for n in (2, 0, 50)))


def test_if_arms_differ_in_size():
    model = parse("""(bool c, float[n] x) => (y, z) {
        y = If(c) <then_branch = a () => (r) { r = Concat<axis=0>(x, x) }, else_branch = b () => (s) { s = Neg(x) }>
        z = Concat<axis=0>(y, x)
    }""")
    check(model, *({"c": c, "x": normal(n)} for n in (2, 0, 50) for c in CONDITIONS))


def test_known_predicate_leaves_no_jump():
    model = parse("""(float[2] x) => (y) <int64 two = {2}> {
        n = Size(x)
        c = Equal(n, two)
        y = If(c) <then_branch = a () => (r) { r = Abs(x) }, else_branch = b () => (s) { s = Neg(x) }>
    }""")
    assert kernels_of(check(model, {"x": normal(2)})) == ["elementwise.chain"]


def test_arm_that_cannot_compile_fails_only_when_taken():
    model = parse("""(bool c, float[6] x) => (y) <int64[1] five = {5}> {
        y = If(c) <then_branch = a () => (r) { r = Abs(x) }, else_branch = b () => (s) { s = Reshape(x, five) }>
    }""")
    compiled = bbrt.compile(model)
    with pytest.raises(bbrt.RunError, match="cannot be reshaped"):
        compiled(False, normal(6))
    np.testing.assert_array_equal(compiled(True, normal(6)), abs(normal(6)))


def test_arms_of_different_rank():
    model = parse("""(bool c, float[6] x) => (y) <int64[2] table = {2, 3}, int64[1] flat = {-1}> {
        t = If(c) <then_branch = a () => (r) { r = Abs(x) }, else_branch = b () => (s) { s = Reshape(x, table) }>
        u = Transpose(t)
        y = Reshape(u, flat)
    }""")
    check(model, *({"c": c, "x": normal(6)} for c in CONDITIONS))


def test_carried_value_grows():
    model = parse("""(int64 n, float[m,2] x) => (y, counts) {
        y, counts = Loop(n, "", x) <body = b (int64 i, bool c, float[?,2] v) => (bool d, float[?,2] w, int64 s) {
            d = Identity(c)
            t = Neg(v)
            w = Concat<axis=0>(t, x)
            s = Size(w)
        }>
    }""")
    compiled = check(model, *({"n": np.array(n), "x": normal(m, 2)} for n, m in ((3, 1), (40, 700), (1, 2), (2, 0))))
    assert "host" not in kernels_of(compiled)
    y, counts = compiled(0, normal(3, 2))
    assert y.shape == (3, 2) and counts.shape == (0,)


def test_carried_values_swap_until_a_condition_fails():
    model = parse("""(float a, float b) => (p, q, all) <bool go = {1}, float top = {100}> {
        p, q, all = Loop("", go, a, b) <body = f (int64 i, bool c, float u, float v)
            => (bool d, float v2, float w, float s) {
            w = Add(u, v)
            v2 = Identity(v)
            s = Identity(u)
            d = Less(w, top)
        }>
    }""")
    check(model, {"a": np.float32([1]).reshape(()), "b": np.float32([1]).reshape(())})


def test_nested_loops_capture_at_any_depth():
    model = parse("""(int64 n, float[k] x) => (y, z) {
        t = Sin(x)
        y, z = Loop(n, "", x) <body = outer (int64 i, bool c, float[k] v) => (bool d, float[k] w, float[k] s) {
            d = Identity(c)
            w = Loop(i, "", v) <body = inner (int64 j, bool e, float[k] u) => (bool f, float[k] r) {
                f = Identity(e)
                h = Cos(u)
                r = Add(h, t)
            }>
            s = Sub(w, v)
        }>
    }""")
    check(model, *({"n": np.array(n), "x": normal(k)} for n, k in ((4, 3), (2, 100))))


def test_carried_values_are_updated_where_they_lie():
    model = parse("""(int64 n, float[k] x) => (y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[k] v) => (bool d, float[k] w) {
            d = Identity(c) w = Cos(v)
        }>
    }""")
    kernels = kernels_of(check(model, {"n": np.array(5), "x": normal(3)}))
    assert kernels[kernels.index("loop") :][:3] == ["loop", "elementwise.chain", "jump"]


def test_weights_that_a_loop_carries_unchanged_are_constants():
    model = parse("""(float[n,8] x, int64 count) => (y, same, doubled) {
        y, same, doubled = Loop(count, "", x, weights, weights) <body = step (
            int64 i, bool going, float[?,8] state, float[8,8] kept, float[8,8] changed
        ) => (bool again, float[?,8] next, float[8,8] kept_next, float[8,8] changed_next) {
            again = Identity(going) next = MatMul(state, kept)
            kept_next = Identity(kept) changed_next = Add(changed, kept)
        }> }""")
    feeds = [{"x": normal(3, 8), "count": np.array(count)} for count in (0, 3)]
    assert "dense.product" in kernels_of(check(with_constants(model, weights=normal(8, 8)), *feeds))
