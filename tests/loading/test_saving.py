import os
import pickle
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from damage import contents_of, with_valid_checksums
from numpy.testing import assert_array_equal
from processes import run_python
from sketches import sketch

import bbrt
from bbrt.compiler.saving.saved_graph import recover
from bbrt.loading import verify
from bbrt.runtime.encoding import decode, encode
from bbrt.runtime.file import File, bytes_of

FROZEN = Path(__file__).with_name("frozen")


@pytest.fixture
def saved(dense, tmp_path):
    bbrt.compile(dense[0]).save(tmp_path / "m.bbrt")
    return tmp_path / "m.bbrt"


def for_other_kernels(path):
    data = path.read_bytes()
    path.write_bytes(with_valid_checksums(data[:28] + bytes(12) + data[40:]))
    return path


def tensors_in(path):
    source = recover(File(bytes_of(path.read_bytes()), "the file"))
    return {tensor.name: source.array(tensor) for tensor in source.proto.graph.initializer}


def test_plain_data_comes_back_the_same():
    value = {"a": [None, True, -(2**63), 2**64 - 1, 0.1, "é\0\udc80", b"\0"], (1, 2): ({}, [])}
    assert decode(bytes_of(encode(value))) == value
    for array in (
        np.arange(6).reshape(2, 3).T,
        np.array([["a"], ["bc"]], object),
        np.zeros((0, 2), bool),
        np.array(1.0),
    ):
        assert_array_equal(decode(bytes_of(encode(array))), array, strict=True)
    with pytest.raises(bbrt.ModelError, match=r"plain data.*function"):
        encode([lambda: 0])


def test_every_way_back_gives_the_same_model(dense, saved, compiles):
    _, x, y = dense
    loaded = bbrt.load(saved)
    models = [loaded, bbrt.load(saved.read_bytes()), bbrt.load(str(saved), precision="f32")]
    models += [pickle.loads(pickle.dumps(loaded, protocol)) for protocol in (2, 5)]
    for model in models:
        assert_array_equal(model(x), y)
        assert (model.inputs, model.program.listing) == (loaded.inputs, loaded.program.listing)
        assert all(constant.ctypes.data % 64 == 0 for constant in model.program.constants)
        model.save(saved.with_name("again"))
        assert saved.with_name("again").read_bytes() == saved.read_bytes()
    assert not compiles


def test_a_pickle_keeps_its_settings_and_needs_no_file(dense, saved):
    data = pickle.dumps(bbrt.load(saved, threads=3, max_memory=10_000))
    saved.unlink()
    model = pickle.loads(data)
    assert model.threads == 3
    with pytest.raises(bbrt.RunError, match="limit of 10000"):
        model(np.zeros((100, 96), np.float32))


def test_other_options_compile_the_graph_again(dense, saved, compiles):
    bbrt.load(saved, shapes={"x": [3, 96]}).save(saved)
    assert bbrt.load(saved, shapes={"x": (3, 96)}).inputs[0].shape == (3, 96) and len(compiles) == 1
    assert bbrt.compile(saved).inputs[0].shape == (3, 96) and len(compiles) == 2
    assert_array_equal(bbrt.load(saved)(dense[1]), dense[2])


@pytest.mark.parametrize(
    "inputs, body, shape",
    [
        ("float[n,200] x", "y = MatMul(x, w)", (200, 250)),
        ("float[n,200] x", "y = Gemm<transB=1>(x, w)", (250, 200)),
        ("float[n,200] x", "t = Transpose(w) y = MatMul(x, t)", (250, 200)),
        ("float[n,64,5,5] x", "y = Conv<strides=[2,2]>(x, w)", (96, 64, 3, 3)),
        ("int64[n] x", "y = Gather(w, x)", (200, 250)),
    ],
)
def test_weights_that_are_only_moved_are_stored_once(tmp_path, inputs, body, shape):
    w = np.random.default_rng(0).standard_normal(shape, np.float32)
    bbrt.compile(sketch(inputs, body, {"w": w})).save(tmp_path / "m.bbrt")
    assert (tmp_path / "m.bbrt").stat().st_size < 1.1 * w.nbytes
    assert_array_equal(tensors_in(tmp_path / "m.bbrt")["w"], w)


def test_a_compiled_model_holds_its_weights_once_and_outlives_its_source(tmp_path):
    w, v, table = np.random.default_rng(0).integers(-4, 5, (3, 900, 900)).astype(np.float32)
    body = "e = Gather(table, i) s = Mul(v, v) p = MatMul(e, w) y = MatMul(p, s)"
    onnx.save(sketch("int64[n] i", body, {"w": w, "v": v, "table": table}), tmp_path / "m.onnx")
    bbrt.compile(tmp_path / "m.onnx")  # imports are not counted
    tracemalloc.start()
    model = bbrt.compile(tmp_path / "m.onnx")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 3.3 * w.nbytes
    (tmp_path / "m.onnx").write_bytes(b"")
    assert_array_equal(model([7]), table[[7]] @ w @ (v * v))
    model.save(tmp_path / "m.bbrt")
    np.testing.assert_equal(tensors_in(tmp_path / "m.bbrt"), {"w": w, "v": v, "table": table})


def test_other_kernels_mean_one_recompile(dense, saved, compiles, caplog):
    for_other_kernels(saved)
    for _ in range(2):
        assert_array_equal(bbrt.load(saved)(dense[1]), dense[2])
    assert len(compiles) == 1 and "other kernels" in caplog.text


def test_without_protobuf_the_error_says_what_to_run(saved):
    code = """
        import logging, sys, bbrt
        sys.modules["google.protobuf"] = None
        logging.disable()
        try:
            bbrt.load(sys.argv[1])
        except bbrt.ModelError as error:
            print(error)
    """
    assert "`bbrt compile` must update it" in run_python(code, for_other_kernels(saved))


def test_the_frozen_file_of_format_1():
    """It computes x @ w + b * b + c, and has a block of each kind."""
    x, w = np.array([[1, 2]], np.float32), np.arange(520, dtype=np.float32).reshape(2, 260)
    model = bbrt.load(FROZEN / "format_1.bbrt")
    assert_array_equal(model(x), x @ w + (w[0] % 5) ** 2 + w[1] % 7)
    assert model.metadata == {"frozen": "1"} and model.inputs[0].shape == (1, 2)


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda data: data[:30], "truncated: it has 30 bytes"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "does not match its length"),
        (lambda data: data.replace(b"\r\n", b"\n"), "copied as text"),
        (lambda data: data[:16] + b"\2" + data[17:], "format 2.*upgrade"),
        (lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:], "checksum of its header and op list"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum of its weights"),
        (lambda data: with_valid_checksums(data[:72] + struct.pack("<Q", 2**63) + data[80:]), "lies outside"),
        (lambda data: with_valid_checksums(data.replace(b"dense.", b"sense.")), "no kernel"),
    ],
)
def test_damage_is_named(saved, damage, cause):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(bbrt.ModelError, match=cause):
        bbrt.load(saved)


def test_a_file_without_its_graph_is_verified_but_not_compiled():
    data = contents_of(bbrt.compile(sketch("int64[n] i", "y = Gather(w, i)", {"w": np.ones(99_999)})).program)
    assert verify(data)
    with pytest.raises(bbrt.ModelError, match="checksum of its weights"):
        verify(data[:-1] + b"\0")
    with pytest.raises(bbrt.ModelError, match="without its graph"):
        bbrt.compile(data)


def test_saving_over_a_loaded_file_harms_nobody(dense, saved):
    loaded = bbrt.load(saved)
    saved.chmod(0o600)
    saved.with_name("link").symlink_to(saved)
    bbrt.compile(sketch("float[n] z", "y = Neg(z)")).save(saved.with_name("link"))
    assert_array_equal(loaded(dense[1]), dense[2])
    assert bbrt.load(saved).inputs[0].name == "z" and saved.stat().st_mode & 0o777 == 0o600


def test_an_interrupted_save_leaves_the_old_file(saved, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before, model = saved.read_bytes(), bbrt.compile(sketch("float[n] z", "y = Neg(z)"))
    for target, cause in ((saved.parent, "not a regular file"), (saved.parent / "no" / "m", "No such file")):
        with pytest.raises(bbrt.Error, match=cause):
            model.save(target)
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.save(saved)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == [saved.name]


def test_a_model_that_waits_for_its_ranks_pickles():
    model = pickle.loads(pickle.dumps(bbrt.load(sketch("float[] x", "y = Add(x, w)", {"w": np.ones(300, np.float32)}))))
    assert_array_equal(model(np.ones((2, 1), np.float32)), np.full((2, 300), 2))
