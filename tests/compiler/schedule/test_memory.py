import resource

import numpy as np
import pytest
from scratch_models import STEPS, branch, chain
from sketches import sketch
from support import check, normal, parse

import bbrt

SIZE = 1 << 18
# How many vectors' worth of scratch a chain may hold, however long it is.
VECTORS = {
    "ifs": 3,
    "ifs of one step": 2,
    "ifs that pass it on": 2,
    "loops of one step": 1,
    "bare compress": 2.5,
    "ifs that change the size": 3,
    "loops": 3,
    "loops that change the size": 3,
    "loops that append": 3.5,
    "nested": 4,
    "scans": 3,
    "compress": 2.5,
    "nonzero": 2.5,
    "top k": 3,
}


@pytest.mark.parametrize("kind", STEPS)
def test_chains_give_the_right_values_as_sizes_and_paths_change(kind):
    proto, feed = chain(kind, 3, 40)
    paths = [(True, 2, 40), (False, 0, 30_000), (True, 3, 300), (False, 1, 20), (True, 0, 40)]
    feeds = [{"v0": abs(normal(size)) / 4, "c": np.array(c), "n": np.array(n)} for c, n, size in paths]
    check(proto, feed, *feeds, tolerance=1e-4)


@pytest.mark.parametrize("shape", ["m", SIZE])
@pytest.mark.parametrize("kind", STEPS)
def test_scratch_is_reused_along_a_chain(kind, shape):
    proto, feed = chain(kind, 12, SIZE, shape)
    model = bbrt.compile(proto, threads=1)
    model.run(feed)
    model.run(feed | {"c": np.array(False)})
    assert model.scratch_bytes < (VECTORS[kind] + 0.1) * feed["v0"].nbytes


@pytest.mark.parametrize("kind", ["ifs", "loops that append", "scans", "compress"])
def test_a_repeated_call_touches_no_new_page(kind):
    proto, feed = chain(kind, 6, SIZE)
    model = bbrt.compile(proto, threads=1)
    out = model.run(feed)
    held, before = model.scratch_bytes, resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        model.run(feed, out=out)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 20
    assert model.scratch_bytes == held


def test_small_results_that_are_kept_do_not_pin_large_ones():
    steps = [
        f"s{i} = Add(x, k{i - 1}m) a{i} = Greater(s{i}, low) b{i} = Compress(s{i}, a{i}) t{i} = ReduceMax(b{i})"
        f" c{i} = Equal(b{i}, t{i}) k{i} = Compress(b{i}, c{i}) k{i}m = ReduceMin(k{i})"
        for i in range(1, 21)
    ]
    body = f"{' '.join(steps)} y = Concat<axis=0>({', '.join(f'k{i}' for i in range(1, 21))})"
    x = normal(SIZE)
    model = check(sketch("float[m] x", body, {"low": np.float32(-9), "k0m": np.float32([0])}), {"x": x})
    assert model.scratch_bytes < 6 * x.nbytes


def test_an_arm_that_is_not_taken_costs_nothing():
    square = "r = Unsqueeze(x, one) s = Mul(r, x) # = ReduceSum<keepdims=0>(s, one)"
    proto = sketch("float[m] x, bool c", branch(square, "# = Neg(x)", "y"), {"one": np.int64([1])})
    model, x = bbrt.compile(proto, max_memory=10**7), normal(SIZE)
    with pytest.raises(bbrt.RunError, match="over the limit"):
        model(x, True)
    np.testing.assert_array_equal(model(x, False), -x)


def test_a_program_of_one_stretch_allocates_nothing():
    model = bbrt.compile(sketch("float[m,m] x", "a = MatMul(x, x) b = Softmax(a) y = MatMul(b, a)"))
    assert not {"allocate", "free", "move"} & set(model.program.kernels)


def test_a_constant_that_one_arm_lays_out_is_laid_out_again_by_the_other():
    arm = "#1 = Expand(row, table) #2 = Reshape(#1, flat) # = {}(#2, x)"
    constants = {"row": normal(1024), "table": np.int64([1100, 1024]), "flat": np.int64([-1])}
    proto = sketch("float[1] x, bool c", branch(arm.format("Add"), arm.format("Mul"), "y"), constants)
    check(proto, *({"x": normal(1), "c": np.array(c)} for c in (False, True)))


@pytest.mark.parametrize("outputs", ["y, few", "few, y"])
def test_a_large_output_of_a_late_size_is_not_held_twice(outputs):
    model = bbrt.compile(parse(f"(float[m] x, int64[1] k) => ({outputs}) {{ few = Tile(k, k) y = Tile(x, k) }}"))
    cases = [(normal(SIZE, seed=seed), count) for seed, count in enumerate([40, 3, 33, 40])]
    results = [model.run({"x": x, "k": np.array([count])}) for x, count in cases]
    assert model.scratch_bytes < 4 * SIZE
    del model
    for (x, count), result in zip(cases, results):
        assert result["y"].flags.writeable and (result["y"].reshape(count, -1) == x).all()
        assert result["few"].tolist() == [count] * count
