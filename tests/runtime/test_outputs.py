"""A call computes only the outputs that it asks for."""

import asyncio
import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import normal, parse, with_constants

import bbrt
import bbrt.ort

# Whatever reads `trap` fails if it is computed, since its index is out of range.
TRAP = "trap = Gather(x, index)"
CONSTANTS = {"w": normal(64, 64) / 8, "zero": np.float32(0)}
LOOP = """Loop(count, "", {0}) <body = body (int64 i, bool go, float[?,64] v) => (bool on, float[?,64] u) {{
    on = Identity(go) t = Tanh({0}) u = {1} }}>"""
BRANCH = """If(flag) <then_branch = yes () => (float[?,64] p) {{ p = Concat<axis=0>({0}, {0}) }},
    else_branch = no () => (float[?,64] q) {{ q = Neg({0}) }}>"""
# Each makes `{1}` from `{0}`.
STEPS = {
    "product": "{1} = MatMul({0}, w)",
    "in_place": "{1}_m = MatMul({0}, w) {1}_s = Softmax({1}_m) {1} = Mul({1}_s, {0})",
    "sizes": "{1}_g = Greater({0}, zero) {1}_n = NonZero({1}_g) {1}_c = Cast<to=1>({1}_n) {1} = Softmax({1}_c)",
    "fixed_loop": "{1} = " + LOOP.replace("{1}", "Add(v, t)"),
    "growing_loop": "{1} = " + LOOP.replace("{1}", "Concat<axis=0>(v, t)"),
    "branch": "{1} = " + BRANCH,
    "host": "{1}_q = SplitToSequence({0}) {1} = ConcatFromSequence<axis=0>({1}_q)",
}


def model_of(body, outputs):
    inputs = "float[n,64] x, int64[k] index, int64 count, bool flag"
    model = with_constants(parse(f"({inputs}) => () {{ {body} }}"), **CONSTANTS)
    for name in outputs:
        model.graph.output.add(name=name)
    return model


def feed_of(rows=5, index=(0, 1, 1)):
    return {"x": normal(rows, 64), "index": np.int64(index), "count": np.int64(3), "flag": np.bool_(rows % 2)}


@pytest.mark.parametrize(("kept", "skipped"), [*zip(STEPS, STEPS), *itertools.pairwise([*STEPS, "product"])])
def test_any_outputs_are_those_of_a_whole_run_and_the_rest_is_skipped(kept, skipped):
    steps = [STEPS[skipped].format("trap", "b"), STEPS[kept].format("x", "a"), STEPS[skipped].format("x", "c")]
    model = bbrt.compile(model_of(" ".join([TRAP, *steps]), "abc"))
    for rows in (5, 400, 2):
        whole = model.run(feed_of(rows))
        for names in ("a", "b", "c", "ca", "ab", ""):
            found = model.run(feed_of(rows, (0, 1, 1) if "b" in names else (999,)), list(names))
            assert list(found) == list(names)
            for name in names:
                assert_array_equal(found[name], whole[name])
    with pytest.raises(bbrt.RunError):
        model.run(feed_of(index=[999]), ["b"])


def test_an_endless_loop_is_not_entered():
    model = bbrt.compile(model_of("a = Relu(x) " + STEPS["fixed_loop"].format("x", "b"), "ab"))
    assert list(model.run(feed_of() | {"count": np.int64(2**62)}, ["a"], timeout=60)) == ["a"]


@pytest.mark.parametrize(
    "body",
    [
        "b = MatMul(x, w) a = Softmax(b)",  # computed in the memory of an output that is not wanted
        f"{TRAP} p = MatMul(x, w) b = Concat<axis=0>(p, trap) a = Softmax(p)",  # and in a part of that
        f"{TRAP} p = MatMul(x, w) a = Softmax(p) s = ReduceSum(trap) b = Mul(p, s)",  # overwritten for another
    ],
)
def test_shared_memory_does_not_tie_outputs_together(body):
    model = bbrt.compile(model_of(body, "ab"))
    assert_array_equal(model.run(feed_of(index=[999]), ["a"])["a"], model.run(feed_of())["a"])


def test_an_output_that_is_not_wanted_takes_no_memory():
    model = bbrt.compile(model_of("a = Relu(x) t = Transpose(x) b = MatMul(x, t)", "ab"), max_memory=10**7)
    assert model.run(feed_of(4000), ["a"])["a"].shape == (4000, 64)
    with pytest.raises(bbrt.RunError, match="limit"):
        model.run(feed_of(4000))


def test_a_size_that_another_output_fixed_is_still_checked():
    body = """g = Greater(x, zero) n = NonZero(g) c = Cast<to=1>(n) b = MatMul(c, w) s = Shape(c)
        a = ConstantOfShape(s)"""
    with pytest.raises(bbrt.RunError, match="must be equal"):
        bbrt.compile(model_of(body, "ab")).run(feed_of(), ["a"])


def test_every_way_of_calling_skips(tmp_path):
    proto = model_of(f"{TRAP} a = Relu(x) b = Neg(trap) c = Abs(x)", "abc")
    bbrt.compile(proto).save(tmp_path / "m.bbrt")
    model, session = bbrt.load(tmp_path / "m.bbrt"), bbrt.ort.InferenceSession(proto.SerializeToString())
    feed = feed_of(index=[999])
    x, written = feed["x"], np.zeros((5, 64), np.float32)
    binding = session.io_binding()
    for name, value in feed.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("a")
    session.run_with_iobinding(binding)
    stream = model.stream({"c": "x"}, {"x": x})
    for found in (
        model.run(feed, ["a"], {"c": written})["a"],
        asyncio.run(model.run_async(feed, ["a"]))["a"],
        stream.run({name: value for name, value in feed.items() if name != "x"}, ["a"])["a"],
        session.run(["a"], feed)[0],
        binding.copy_outputs_to_cpu()[0],
    ):
        assert_array_equal(found, np.maximum(x, 0))
    assert_array_equal(written, abs(x))
    assert_array_equal(stream.state["x"], abs(x))


def test_a_slot_is_called_for_its_effects():
    note, seen = bbrt.Slot("note", returns=bbrt.f32["n"]), []
    proto = bbrt.trace(lambda x: (x + 1, note(x * 2)), bbrt.f32["n"])
    model = bbrt.compile(proto, bind={"note": lambda x: seen.append(x.tolist()) or x})
    model.run({"x": np.float32([3])}, [model.outputs[0].name])
    assert seen == [[6]]


def test_each_of_many_outputs():
    names = [f"y{number}" for number in range(100)]
    model = bbrt.compile(model_of(" ".join(f"{y} = Neg({x})" for x, y in zip(["x", *names], names)), names))
    feed = feed_of()
    for number, name in enumerate(names):
        assert_array_equal(model.run(feed, [name])[name], feed["x"] * (1 if number % 2 else -1))


def test_a_damaged_list_of_needs_cannot_run_what_is_not_prepared():
    steps = [STEPS["sizes"].format("x", "a"), STEPS["branch"].format("x", "b"), STEPS["product"].format("x", "c")]
    program = bbrt.compile(model_of(" ".join(steps), "abc")).program
    random, results = np.random.default_rng(0), 0
    for _ in range(200):
        needs = program.needs[random.random(len(program.needs)) < 0.9]
        try:
            results += len(bbrt.Model(program._replace(needs=needs)).run(feed_of(), ["c", "b"], timeout=1))
        except bbrt.Error:
            continue
    assert 0 < results < 400
