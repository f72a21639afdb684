"""Tests that take `ort` run on the real ONNX Runtime too, so each expectation is known to be its behaviour."""

import json
import pickle
import queue
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from encoders import encoder
from support import parse

import bbrt
import bbrt.ort

TEXT = """(float[n, ?, 2] x, int64[k] i, float[2] w = {1, 2}) => (float[a, b, c] y, int64[?] z) {
    y = Mul(x, w)
    z = Neg(i)
}"""
ENDLESS = """(bool go) => (float y) <float zero = {0}> {
    y = Loop("", go, zero) <body = step (int64 i, bool on, float a) => (bool more, float b) {
        more = Identity(on)
        b = Cos(a)
    }>
}"""
X, INDICES = np.ones((1, 3, 2), np.float32), np.array([4])
FEED, Y = {"x": X, "i": INDICES}, [[[1, 2]] * 3]


@pytest.fixture(params=[onnxruntime, bbrt.ort], ids=["real", "bbrt"])
def ort(request):
    return request.param


def open_session(ort, text=TEXT, *arguments, **keywords):
    return ort.InferenceSession(parse(text).SerializeToString(), *arguments, **keywords)


def error_class(ort, name):
    return getattr(ort.capi.onnxruntime_pybind11_state, name)


def described(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


def test_run(ort):
    session = open_session(ort)
    for names in (None, []):
        assert [output.tolist() for output in session.run(names, FEED)] == [Y, [-4]]
    assert [output.tolist() for output in session.run(["z", "y", "z"], FEED)] == [[-4], Y, [-4]]
    for x in (X.astype(int).tolist(), ort.OrtValue.ortvalue_from_numpy(X)):
        [y] = session.run(output_names=["y"], input_feed={"x": x, "i": [1]}, run_options=ort.RunOptions())
        assert (y.dtype, y.tolist()) == (np.float32, Y)
    assert session.run(["y"], FEED | {"w": np.zeros(2, np.float32)})[0].sum() == 0


def test_descriptions(ort, tmp_path):
    model = parse(TEXT)
    model.producer_name, model.doc_string, model.graph.doc_string, model.model_version = "maker", "about", "inner", 3
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    onnx.save(model, "m.onnx")
    for _ in ("compiled", "from the cache"):
        session = ort.InferenceSession(tmp_path / "m.onnx")
        assert session._model_path == str(tmp_path / "m.onnx")
        assert described(session.get_inputs()) == [
            ("x", "tensor(float)", ["n", None, 2]),
            ("i", "tensor(int64)", ["k"]),
        ]
        assert described(session.get_outputs()) == [
            ("y", "tensor(float)", ["a", "b", 2]),
            ("z", "tensor(int64)", ["k"]),
        ]
        assert described(session.get_overridable_initializers()) == [("w", "tensor(float)", [2])]
        meta = session.get_modelmeta()
        assert (meta.producer_name, meta.description, meta.graph_description) == ("maker", "about", "inner")
        assert (meta.graph_name, meta.domain, meta.version) == ("test", "", 3)
        assert meta.custom_metadata_map == {"character": "a\nb"}
    assert open_session(ort)._model_path is None
    assert open_session(ort).get_modelmeta().version == 2**63 - 1


def test_a_description_in_another_encoding():
    model = parse(TEXT)
    model.doc_string = "cafe"
    session = bbrt.ort.InferenceSession(model.SerializeToString().replace(b"cafe", b"caf\xe9"))
    assert session.get_modelmeta().description == r"caf\xe9"


def test_objects_and_strings(ort):
    text = """(seq(double[n]) a, optional(float[2]) b, string[k] c, float[1, 2] p) =>
              (seq(double[n]) s, bool has, string[k] t, seq(map(int64, float)) m) {
        s = Identity(a)
        has = OptionalHasElement(b)
        t = Identity(c)
        m = ai.onnx.ml.ZipMap<classlabels_int64s = [5, 7]>(p)
    }"""
    session = open_session(ort, text)
    assert described(session.get_inputs())[:3] == [
        ("a", "seq(tensor(double))", []),
        ("b", "optional(tensor(float))", [2]),
        ("c", "tensor(string)", ["k"]),
    ]
    assert session.get_outputs()[3].type == "seq(map(int64,tensor(float)))"
    sequence, has, strings, maps = session.run(None, {"a": [np.ones(1)], "c": np.array(["é"]), "p": [[0.5, 2]]})
    assert (sequence, has, strings.tolist(), maps) == ([[1]], False, ["é"], [{5: 0.5, 7: 2}])


def test_an_undeclared_rank(ort):
    session = open_session(ort, "(float[] x) => (float[] y) { y = Neg(x) }")
    assert described(session.get_inputs()) == [("x", "tensor(float)", [])]
    assert session.run(None, {"x": X})[0].shape == X.shape


def test_providers(ort):
    cpu = "CPUExecutionProvider"
    assert cpu in ort.get_available_providers() and cpu in ort.get_all_providers()
    for keywords in ({"providers": [(cpu, {"a": 1})]}, {"providers": (cpu,), "provider_options": [{}]}):
        session = open_session(ort, **keywords)
        assert (session.get_providers(), session.get_provider_options()) == ([cpu], {cpu: {}})
    session.set_providers([cpu])
    with pytest.warns(UserWarning, match="Specified provider 'CUDAExecutionProvider' is not in available"):
        assert open_session(ort, providers=["CUDAExecutionProvider", cpu]).get_providers() == [cpu]
    with pytest.raises(ValueError, match="strings or"):
        session.set_providers([3])


def test_errors(ort):
    for source, name in (("absent.onnx", "NoSuchFile"), (b"abc", "InvalidProtobuf")):
        with pytest.raises(error_class(ort, name)):
            ort.InferenceSession(source)
    with pytest.raises(error_class(ort, "InvalidGraph"), match="Unheard"):
        open_session(ort, "(float x) => (float y) { y = Unheard(x) }")
    with pytest.raises(TypeError):
        ort.InferenceSession(3)
    session = open_session(ort)
    with pytest.raises(ValueError, match="missing"):
        session.run(None, {"x": X})
    for names, changes in ((["q"], {}), (None, {"q": X}), (None, {"x": X[0]}), (None, {"x": X.astype(np.uint8)})):
        with pytest.raises(error_class(ort, "InvalidArgument")):
            session.run(names, FEED | changes)


def public(thing):
    return {name: getattr(thing, name) for name in dir(thing) if not name.startswith("_")}


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_every_option_has_the_real_default(name):
    ours, real = (public(getattr(module, name)()) for module in (bbrt.ort, onnxruntime))
    assert ours.keys() <= real.keys()
    for key, value in real.items():
        assert callable(value) or ours[key] == getattr(value, "value", value), key


def test_the_names_are_the_real_ones():
    assert set(bbrt.ort.__all__) - set(dir(onnxruntime)) == {"install"}
    for name in ("InferenceSession", "OrtValue", "IOBinding"):
        assert public(getattr(bbrt.ort, name)).keys() <= public(getattr(onnxruntime, name)).keys()
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        real = {key: int(value) for key, value in getattr(onnxruntime, name).__members__.items()}
        assert dict(getattr(bbrt.ort, name).__members__) == real
    for name, value in public(onnxruntime.capi.onnxruntime_pybind11_state).items():
        if isinstance(value, type) and issubclass(value, Exception):
            assert issubclass(error_class(bbrt.ort, name), bbrt.Error)


def test_module_functions(ort):
    assert (ort.get_device(), ort.get_version_string(), ort.has_collective_ops()) == ("CPU", ort.__version__, False)
    assert ort.disable_telemetry_events() is None
    with pytest.raises(RuntimeError, match="severity"):
        ort.set_default_logger_severity(9)


def test_options(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.optimized_model_filepath = 1, "optimized.onnx"
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("key", "value")
    options.add_free_dimension_override_by_name("n", 1)
    session = open_session(ort, TEXT, options)
    assert session.get_inputs()[0].shape == [1, None, 2]
    assert session.get_session_options().get_session_config_entry("key") == "value"
    assert onnxruntime.InferenceSession("optimized.onnx").run(["y"], FEED)[0].tolist() == Y
    with pytest.raises(RuntimeError, match="does not have configuration"):
        options.get_session_config_entry("other")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_terminate_stops_a_run(ort):
    session, options = open_session(ort, ENDLESS), ort.RunOptions()
    options.log_severity_level = 4
    threading.Timer(0.05, setattr, [options, "terminate", True]).start()
    for go in (True, False):
        with pytest.raises(error_class(ort, "Fail")):
            session.run(None, {"go": np.array(go)}, options)
    options.terminate = False
    assert session.run(None, {"go": np.array(False)}, options) == [0]


def test_run_async(ort):
    options, replies = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = open_session(ort, TEXT, options)
    session.run_async(["z"], FEED, lambda *reply: replies.put(reply), "mine")
    assert replies.get(timeout=30) == ([[-4]], "mine", "")


def test_profiling(ort):
    assert open_session(ort).end_profiling() == ""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, "times"
    session = open_session(ort, TEXT, options)
    session.run(None, FEED)
    path = session.end_profiling()
    assert path.startswith("times_") and {event["ph"] for event in json.loads(Path(path).read_text())} == {"X"}


def test_ort_values(ort):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([1, 3, 2], "tensor(float)", 1)
    assert (value.device_name(), value.data_ptr(), value.tensor_size_in_bytes()) == ("cpu", array.ctypes.data, 24)
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence() and not value.is_sparse_tensor()
    value.update_inplace(2 * X)
    assert array.sum() == value.numpy().sum() == 12
    for element in (np.int64, onnx.TensorProto.INT64):
        assert ort.OrtValue.ortvalue_from_shape_and_type([2], element).data_type() == "tensor(int64)"
    feed = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    assert open_session(ort).run_with_ort_values(["y"], feed)[0].numpy().tolist() == Y
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(X, "cuda")


def test_io_binding(ort):
    session, x, y = open_session(ort), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("i", INDICES)
    with pytest.raises(RuntimeError, match="one output"):
        session.run_with_iobinding(binding)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert [output.tolist() for output in binding.copy_outputs_to_cpu()] == [[-4], Y] and y.tolist() == Y
    x *= 2
    session.run_with_iobinding(binding)
    assert y.sum() == 18 and binding.get_outputs()[1].data_ptr() == y.ctypes.data

    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("i", ort.OrtValue.ortvalue_from_numpy(INDICES + 1))
    binding.bind_ortvalue_output("z", z := ort.OrtValue.ortvalue_from_shape_and_type([1], np.int64))
    session.run_with_iobinding(binding)
    assert z.numpy().tolist() == [-5] and len(binding.get_outputs()) == 1
    binding.clear_binding_inputs()
    for mistake in (lambda: session.run_with_iobinding(binding), lambda: binding.bind_cpu_input("q", X)):
        with pytest.raises(RuntimeError):
            mistake()


def test_what_only_bbrt_does():
    options, shrink = bbrt.ort.SessionOptions(), bbrt.ort.RunOptions()
    options.intra_op_num_threads = 1
    shrink.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session = pickle.loads(pickle.dumps(open_session(bbrt.ort, TEXT, options)))
    assert session.run(["y"], FEED, shrink)[0].tolist() == Y
    assert (session._model.threads, session._model.scratch_bytes) == (1, 0)
    with pytest.raises(error_class(bbrt.ort, "NotImplemented")):
        options.register_custom_ops_library("library.so")


def test_install_refuses_once_the_real_one_is_imported():
    with pytest.raises(bbrt.Error, match="already imported"):
        bbrt.ort.install()
    assert sys.modules["onnxruntime"] is onnxruntime


def test_install_gives_its_options_to_every_session(tmp_path):
    (tmp_path / "encoder.onnx").write_bytes(encoder().SerializeToString())
    (tmp_path / "main.py").write_text(
        f"""
import multiprocessing, sys
sys.path.append({str(Path(bbrt.__file__).parents[1])!r})

def padding():
    import numpy, onnxruntime
    feed = dict(input_ids=numpy.array([[1, 2]]), attention_mask=numpy.array([[1, 0]]))
    return onnxruntime.InferenceSession("encoder.onnx").run(None, feed)[0].any(axis=2).tolist()

if __name__ == "__main__":
    import bbrt.ort
    for wrong in (dict(skip=True), dict(skip_padding=1)):
        try:
            bbrt.ort.install(**wrong)
        except bbrt.InputError:
            continue
        sys.exit("no error")
    bbrt.ort.install(skip_padding=True, threads=1)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert padding() == pool.apply(padding) == [[True, False]]
    bbrt.ort.install()
    assert padding() == [[True, True]]
"""
    )
    subprocess.run([sys.executable, "main.py"], check=True, timeout=120, cwd=tmp_path)


def test_install_reaches_spawned_workers(tmp_path):
    (tmp_path / "main.py").write_text(
        f"""
import multiprocessing, sys
sys.path.append({str(Path(bbrt.__file__).parents[1])!r})

def names():
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail
    import onnxruntime
    return onnxruntime.__name__, issubclass(Fail, sys.modules["bbrt"].Error)

if __name__ == "__main__":
    import bbrt.ort
    bbrt.ort.install()
    bbrt.ort.install()
    assert names() == ("bbrt.ort", True) and "onnx" not in sys.modules
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(names) == ("bbrt.ort", True)
"""
    )
    subprocess.run([sys.executable, "main.py"], check=True, timeout=120)
