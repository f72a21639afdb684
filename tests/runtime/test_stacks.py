"""Loading, compiling and running on a thread whose stack is 128 KB, as is musl's default."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from processes import run_python
from sketches import sketch

import bbrt
from bbrt import _libraries

LARGEST_FRAME = 40 * 1024  # leaves room for the frames round it, Python's and a signal's


def test_a_small_stack_is_enough(tmp_path):
    generator = np.random.default_rng(0)
    shapes = {"k": (64, 64, 3, 3), "w": (64, 2000), "g": (2000,)}
    body = """
        c = Conv<pads=[1,1,1,1]>(x, k) s = Sigmoid(c) a = Add(s, x) p = MaxPool<kernel_shape=[2,2]>(a)
        m = ReduceMean<keepdims=0>(p, axes) d = MatMul(m, w) l = LayerNormalization(d, g) e = Softmax(l)
        f = Cast<to=11>(e) t = Transpose(f) y = MatMul(f, t)
    """
    weights = {name: generator.standard_normal(shape, np.float32) / 20 for name, shape in shapes.items()}
    onnx.save(sketch("float[n,64,16,16] x", body, weights | {"axes": [2, 3]}), tmp_path / "m.onnx")
    code = """
        import os, sys, threading, numpy as np, bbrt
        os.environ["BBRT_CACHE_DIR"] = sys.argv[1]
        x, results = np.random.default_rng(0).random((9, 64, 16, 16), np.float32), []
        def work():
            bbrt.load(f"{sys.argv[1]}/m.onnx").save(f"{sys.argv[1]}/m.bbrt")
            results.append(bbrt.load(f"{sys.argv[1]}/m.bbrt", threads=2)(x))
        threading.stack_size(128 * 1024)
        (thread := threading.Thread(target=work)).start()
        thread.join()
        work()
        print(np.array_equal(*results))
    """
    assert run_python(code, tmp_path) == "True\n"


def test_it_is_enough_for_lapack_on_many_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    bbrt.compile(sketch("double[n,n] x", "y = Det(x)")).save(tmp_path / "m.bbrt")
    code = """
        import sys, threading, numpy as np, bbrt
        model = bbrt.load(sys.argv[1])
        threading.stack_size(128 * 1024)
        threading.Thread(target=lambda: print([float(model(np.eye(side))) for side in (64, 600)])).start()
    """
    assert run_python(code, tmp_path / "m.bbrt") == "[1.0, 1.0]\n"


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86-64 code")
@pytest.mark.parametrize("library", _libraries.installed())
def test_no_function_has_a_large_frame(library):
    path = Path(_libraries.FOLDER, library + _libraries.SUFFIX)
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    # Where the compiler probes a large frame page by page, it first works out the frame's end in r11.
    sizes = re.findall(r"sub +\$0x([0-9a-f]{1,8}),%rsp|lea +-0x([0-9a-f]+)\(%rsp\),%r11", code)
    assert 0 < max(int("".join(size), 16) for size in sizes) <= LARGEST_FRAME
