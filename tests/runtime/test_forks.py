"""A child forked at any moment of another thread's work can use bbrt."""

import textwrap

import numpy as np
import onnx
import pytest
from processes import run_python
from sketches import sketch

import bbrt

PRELUDE = """
    import os, signal, sys, threading, time, warnings
    os.environ.pop("OPENBLAS_NUM_THREADS", None)
    import numpy as np, bbrt
    warnings.simplefilter("ignore", DeprecationWarning)

    def in_child(work):
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(0 if work() else 1)
        return child

    def succeeds(child):
        return os.waitpid(child, 0)[1] == 0
"""


def run_with_prelude(code, *arguments):
    return run_python(textwrap.dedent(PRELUDE) + textwrap.dedent(code), *arguments)


@pytest.mark.parametrize("body", ["y = MatMul(x, x)", "y = Det(x)"])
def test_during_calls_into_blas(tmp_path, body):
    bbrt.compile(sketch("double[n,4,4] x", body)).save(tmp_path / "m.bbrt")
    code = """
        model, x, stop = bbrt.load(sys.argv[1], threads=1), np.random.default_rng(0).random((20000, 4, 4)), []
        expected = model(x[:2])
        def keep_running():
            while not stop:
                model(x)
        threading.Thread(target=keep_running).start()
        print(all(succeeds(in_child(lambda: np.array_equal(model(x[:2]), expected))) for _ in range(100)))
        stop.append(True)
    """
    assert run_with_prelude(code, tmp_path / "m.bbrt") == "True\n"


@pytest.mark.parametrize(
    "module", ["bbrt.loading", "bbrt.compiler.ir.dims", "google.protobuf.message", "bbrt.runtime.arguments"]
)
def test_during_an_import_by_a_first_compile_or_call(tmp_path, module):
    onnx.save(sketch("float[n] x", "y = Neg(x)"), tmp_path / "m.onnx")
    code = """
        importing = threading.Event()
        def pause(event, details):  # as the module's code is about to run, with its lock held
            if event == "exec" and not importing.is_set():
                if getattr(details[0], "co_filename", "") == getattr(sys.modules.get(sys.argv[2]), "__file__", None):
                    importing.set()
                    time.sleep(0.2)
        sys.addaudithook(pause)
        def work():
            return bbrt.compile(sys.argv[1])([1.0]) == -1
        threading.Thread(target=work).start()
        print(importing.wait(60), succeeds(in_child(work)))
    """
    assert run_with_prelude(code, tmp_path / "m.onnx", module) == "True True\n"


def test_it_does_not_wait_for_the_applications_own_imports(tmp_path):
    (tmp_path / "serving.py").write_text("import __main__\n__main__.started.set()\n__main__.forked.wait()")
    code = """
        import bbrt._forks
        bbrt._forks.PATIENCE_SECONDS = float("inf")
        sys.path.append(sys.argv[1])
        started, forked = threading.Event(), threading.Event()
        threading.Thread(target=__import__, args=["serving"]).start()
        started.wait()
        print(succeeds(in_child(lambda: True)))
        forked.set()
    """
    assert run_with_prelude(code, tmp_path) == "True\n"


def test_during_a_compile_in_a_call(tmp_path):
    """Feeding a weight that was compiled as a constant compiles the model again."""
    proto = sketch("float[2000] x, float[2000] w", "y = Add(x, w)", {"w": np.ones(2000, np.float32)})
    bbrt.compile(proto).save(tmp_path / "m.bbrt")
    code = """
        model, x = bbrt.load(sys.argv[1]), np.full(2000, 2, np.float32)
        def work():
            return (model(x, w=x) == 4).all()
        (thread := threading.Thread(target=work)).start()
        children = []
        while thread.is_alive() and len(children) < 3:
            time.sleep(0.005)
            children.append(in_child(work))
        print(all(map(succeeds, children)))
    """
    assert run_with_prelude(code, tmp_path / "m.bbrt") == "True\n"
