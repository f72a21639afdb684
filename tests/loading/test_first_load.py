"""What a first load costs in memory and work, and what it leaves behind."""

import cProfile
import gc
import pstats
import sys

import numpy as np
import onnx
import pytest
from processes import run_python
from sketches import sketch

import bbrt
from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import Compilation, building
from bbrt.compiler.ir.checks import require
from bbrt.compiler.ir.constants import HUGE_PAGE_BYTES, MAPPED_BYTES, allocate

MEASURE = """
    import os, sys, numpy, bbrt.compiler.saving.saved_graph
    def megabytes(field):
        return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) / 1024
    os.environ["BBRT_CACHE_DIR"] = sys.argv[2]
    resident, private = megabytes("VmRSS"), megabytes("RssAnon")
    model = bbrt.load(sys.argv[1], threads=1)
    model(numpy.ones((1, 512), "f"))
    print(megabytes("VmHWM") - resident, megabytes("RssAnon") - private)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_are_in_memory_once_and_end_up_shared(tmp_path):
    generator, layers = np.random.default_rng(0), 64  # of a megabyte each
    weights = {f"w{i}": generator.random((512, 512), np.float32) / 256 for i in range(layers)}
    body = " ".join(f"a{i} = MatMul(v{i}, w{i}) v{i + 1} = Relu(a{i})" for i in range(layers))
    onnx.save(sketch("float[n,512] v0", body, weights), tmp_path / "m.onnx")
    peak, private = map(float, run_python(MEASURE, tmp_path / "m.onnx", tmp_path / "cache").split())
    assert peak < 1.5 * layers and private < 0.3 * layers


@pytest.mark.parametrize("size", [0, 3, MAPPED_BYTES, HUGE_PAGE_BYTES, HUGE_PAGE_BYTES + 1])
def test_constants_are_aligned_zeros_at_every_size(size):
    array = allocate((size,), np.uint8)
    assert array.shape == (size,) and array.flags.writeable and not array.any()
    assert size == 0 or array.ctypes.data % 64 == 0


@pytest.mark.parametrize("size", [2**60, 2**70])
def test_a_constant_past_memory_is_a_memory_error(size):
    with pytest.raises(MemoryError):
        allocate((size,), np.uint8)


@pytest.mark.parametrize("threshold", [0, 123, 10**7])
def test_the_collector_is_left_as_it_was(threshold):
    before = gc.get_threshold()
    gc.set_threshold(threshold)
    try:
        bbrt.compile(sketch("float[2] x", "y = Relu(x)"))
        with pytest.raises(bbrt.ModelError):
            bbrt.compile(sketch("float[2] x, float[3] z", "y = Add(x, z)"))
        assert gc.get_threshold() == (threshold, *before[1:]) and gc.isenabled()
    finally:
        gc.set_threshold(*before)


def test_a_condition_that_holds_writes_no_message():
    class Unprintable:
        def __str__(self):
            pytest.fail("it was printed")

    with building(Compilation()) as built:
        require(True, "{0}", Unprintable())
        require(dims.Symbol("n").size + 1, "{0}", Unprintable())
    assert built.nodes == []


def test_layers_of_one_size_share_their_arithmetic():
    def formulas_made(layers):
        body = " ".join(f"v{i + 1} = Conv<pads=[1,1,1,1]>(v{i}, w)" for i in range(layers))
        model = sketch("float[n,4,h,w] v0", body, {"w": np.ones((4, 4, 3, 3), np.float32)})
        with cProfile.Profile() as profile:
            bbrt.compile(model)
        return sum(row[1] for key, row in pstats.Stats(profile).stats.items() if key[2] == "_collect")

    assert 0 < formulas_made(40) < 1.5 * formulas_made(4)
