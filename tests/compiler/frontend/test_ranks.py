"""Ranks that the compiler cannot take for granted: those of an If's results, and those of undeclared inputs."""

import itertools

import numpy as np
import onnx
import pytest
from onnx_cases import assert_matches
from support import assert_close, check, kernels_of, normal, parse, with_constants

import bbrt

NESTED = """
    t = If(c) <then_branch = a () => (r) {
        u = If(d) <then_branch = e () => (p) { p = Reshape(x, table) }, else_branch = f () => (q) { q = Neg(x) }>
        r = Abs(u)
    }, else_branch = b () => (s) { s = ReduceSum<keepdims=0>(x) }>
"""


@pytest.mark.parametrize("rest", ["v = Transpose(t)\n y = Reshape(v, flat)", "y = Transpose(t)"])
def test_nested_ifs(rest):
    model = parse(f"""(bool c, bool d, float[6] x) => (y, z) <int64[2] table = {{2, 3}}, int64[1] flat = {{-1}}> {{
        {NESTED} {rest}
        z = Neg(x)
    }}""")
    feeds = [
        {"c": np.array(c), "d": np.array(d), "x": normal(6)} for c, d in itertools.product([True, False], repeat=2)
    ]
    assert ("host" in kernels_of(check(model, *feeds))) == ("flat" not in rest)


def test_ifs_inside_a_loop():
    model = parse(f"""(int64 n, bool d, float[6] x) => (y) <int64[2] table = {{2, 3}}, int64 one = {{1}}> {{
        y = Loop(n, "") <body = g (int64 i, bool going) => (bool again, float item) {{
            again = Identity(going)
            c = Less(i, one)
            {NESTED}
            item = ReduceMax<keepdims=0>(t)
        }}>
    }}""")
    check(model, *({"n": np.array(3), "d": np.array(d), "x": normal(6)} for d in (True, False)))


def squeezes(count, follow):
    """Each input loses its first axis if that has size 1, as PyTorch writes `squeeze(0)`."""
    steps = [
        f"""s{n} = Shape<end=1>(x{n})
        c{n} = Equal(s{n}, one)
        t{n} = If(c{n}) <then_branch = a () => (p{n}) {{ p{n} = Squeeze(x{n}, zero) }},
                         else_branch = b () => (q{n}) {{ q{n} = Identity(x{n}) }}>
        y{n} = {follow}(t{n})"""
        for n in range(count)
    ]
    inputs, outputs = (", ".join(form.format(n) for n in range(count)) for form in ("float[?,2,3] x{}", "y{}"))
    return parse(f"({inputs}) => ({outputs}) <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{ {' '.join(steps)} }}")


def test_an_arm_that_does_not_suit_what_follows_becomes_a_check():
    feed = {f"x{n}": normal(1, 2, 3, seed=n) for n in range(14)}
    compiled = check(squeezes(14, "Transpose<perm=[1,0]>"), feed, expected=[x[0].T for x in feed.values()])
    assert "jump" not in kernels_of(compiled)
    with pytest.raises(bbrt.InputError, match=r"this branch cannot run: Transpose.*axis 0 of input 'x9'"):
        compiled.run(feed | {"x9": normal(2, 2, 3)})


@pytest.mark.parametrize("count", [3, 8, 40])
def test_too_many_paths_are_compiled_as_they_are_taken(count):
    feeds = [{f"x{n}": normal(1 + n // period % 2, 2, 3) for n in range(count)} for period in (1, 2)]
    model = check(squeezes(count, "Neg"), {name: normal(1, 2, 3) for name in feeds[0]})
    assert not model.piecewise  # that each is squeezed is the case to have ready
    assert bool(check(squeezes(count, "Neg"), *feeds).piecewise) == (count > 3)


UNDECLARED = "(float[] x, float[2] b) => (y) { t = Transpose(x)\n u = Add(t, b)\n y = Mul(u, w) }"


def test_an_input_of_undeclared_rank_compiles_on_first_call(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(with_constants(parse(UNDECLARED), w=normal(5000, 1, 1, 1)), path)
    model = bbrt.load(path, threads=1)
    path.write_bytes(bytes(path.stat().st_size))
    assert isinstance(model, bbrt.Model) and model.threads == 1 and "in pieces" in model.explain()
    assert [(port.name, port.shape) for port in model.inputs] == [("x", ("...",)), ("b", (2,))]
    b = normal(2)
    for x in (normal(), normal(2, 3), normal(2), normal(2, 5)):
        assert_close(model(x, b=b), (x.T + b) * normal(5000, 1, 1, 1))
    assert model.explain().count("weights:") == 3
    assert list(model.run({"x": 1.0, "b": b})) == ["y"]
    with pytest.raises(bbrt.InputError, match="missing input 'x'"):
        model(b=b)


def test_an_input_of_undeclared_rank_can_be_saved_and_streamed(tmp_path):
    source = with_constants(parse(UNDECLARED), w=np.float32(2))
    for shapes in (None, {"x": (None, None)}):
        bbrt.compile(source, shapes=shapes).save(tmp_path / "a.bbrt")
        model = bbrt.load(tmp_path / "a.bbrt")
        assert model([[1], [2]], [1, 1]).tolist() == [[4, 6]]
        stream = model.stream({"y": "x"}, {"x": np.ones((2, 2))})
        stream.run({"b": [0, 1]})
        assert stream.state["x"].tolist() == [[2, 4], [2, 4]]


def test_the_rank_inside_a_sequence():
    model = bbrt.compile(parse("(seq(float[]) s) => (y) { y = ConcatFromSequence<axis=-1>(s) }"))
    assert_matches(model([[1], [2, 3]]), np.float32([1, 2, 3]))
    assert_matches(model([[[1]], [[2]]]), np.float32([[1, 2]]))


ACCUMULATING = """(int64 n, bool go, float[k] x) => (y, seen)
<float zero = {{0}}, int64 three = {{3}}, int64[1] a = {{0}}> {{
    y, seen = Loop(n, go, zero) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w, int64 s) {{
        d = Less(i, three)
        w = {}
        s = Identity(i)
    }}>
}}"""


def test_a_carried_value_takes_its_rank_in_the_first_iteration():
    model, x = parse(ACCUMULATING.format("Add(v, x)")), np.float32([1, 2])
    for limit, trips in [(1, 1), (3, 3), (9, 4)]:
        compiled = check(model, {"n": limit, "go": True, "x": x}, expected=[x * trips, np.arange(trips)])
    for limit, go in [(0, True), (2, False)]:
        assert [each.shape for each in compiled(limit, go, x)] == [(), (0,)]


def test_a_rank_that_never_settles():
    model = parse(ACCUMULATING.format("Unsqueeze(v, a)"))
    check(model, {"n": 9, "go": True, "x": normal(2)}, expected=[np.zeros((1,) * 4, np.float32), np.arange(4)])
