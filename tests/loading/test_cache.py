import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from processes import run_python
from sketches import sketch

import bbrt
from bbrt.compiler.saving import saved_graph
from bbrt.loading import cache


def write(path, value, size=1000, external=False):
    path.parent.mkdir(exist_ok=True)
    path.with_name("data").unlink(missing_ok=True)
    proto = sketch("int64[n] i", "y = Gather(w, i)", {"w": np.full(size, value, np.float32)})
    onnx.save(proto, path, save_as_external_data=external, location="data")
    return path


def entries(folder):
    return sorted(folder.glob("*/*.bbrt"))


def test_a_second_process_finds_it_without_onnx(tmp_path):
    path = write(tmp_path / "m.onnx", 5, external=True)
    bbrt.load(path)
    assert (
        run_python("import sys, bbrt; print(bbrt.load(sys.argv[1])([0]), 'onnx' in sys.modules)", path)
        == "[5.] False\n"
    )


def test_the_key_is_content_options_and_build(tmp_path, compiles, monkeypatch):
    path = write(tmp_path / "m.onnx", 1)
    bbrt.load(path)
    bbrt.load(shutil.copy(path, tmp_path / "copy.onnx"), threads=2, precision="f32")
    assert len(compiles) == 1
    assert bbrt.load(path, shapes={"i": (2,)}).inputs[0].shape == (2,) and len(compiles) == 2
    monkeypatch.setattr(cache, "_build", lambda: "another")
    bbrt.load(path)
    bbrt.compile(path)
    assert len(compiles) == 4


@pytest.mark.parametrize("external", [False, True])
def test_a_change_that_keeps_size_and_time_is_seen(tmp_path, compiles, external):
    for value in (1, 2, 1, 2):
        path = write(tmp_path / "m.onnx", value, external=external)
        os.utime(path, (0, 0))
        assert bbrt.load(path)([0]) == value
    assert len(compiles) == 2


def test_a_settled_file_is_hashed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_NANOSECONDS", -(10**9))
    bbrt.load(path := write(tmp_path / "m.onnx", 3))
    monkeypatch.delattr(cache, "shorten")
    assert bbrt.load(path)([0]) == 3


def test_a_file_replaced_during_a_load_is_stored_under_what_was_compiled(tmp_path, monkeypatch):
    path, read_model = write(tmp_path / "m.onnx", 1), saved_graph.read_model
    with monkeypatch.context() as patch:
        patch.setattr(saved_graph, "read_model", lambda *given: write(path, 2) and read_model(*given))
        assert bbrt.load(path)([0]) == 1
    assert bbrt.load(path)([0]) == 2 and bbrt.load(write(path, 1))([0]) == 1


def test_it_is_private(tmp_path, cache_folder, compiles):
    bbrt.load(path := write(tmp_path / "m.onnx", 1))
    (entry,) = entries(cache_folder)
    assert (entry.stat().st_mode & 0o777, entry.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    entry.parent.chmod(0o777)
    assert bbrt.load(path)([0]) == 1 and len(compiles) == 2


def test_a_damaged_entry_is_replaced(tmp_path, cache_folder, compiles):
    bbrt.load(path := write(tmp_path / "m.onnx", 1))
    entries(cache_folder)[0].write_bytes(b"\x89BBRT")
    assert bbrt.load(path)([0]) == bbrt.load(path)([0]) == 1 and len(compiles) == 2


def test_the_least_recently_used_go_first(tmp_path, cache_folder, compiles, monkeypatch):
    monkeypatch.setenv("BBRT_CACHE_MB", "1")
    paths = [write(tmp_path / f"{value}.onnx", value, 100_000) for value in range(3)]
    evicted = [bbrt.load(path) for path in paths[:2]][1]
    for entry in entries(cache_folder):
        os.utime(entry, (0, 0))
    for path in (paths[0], paths[2], paths[0], write(tmp_path / "large.onnx", 0, 300_000), paths[2]):
        bbrt.load(path)
    assert (len(entries(cache_folder)), len(compiles), evicted([0])) == (2, 4, 1)


def test_it_is_skipped_when_off_or_unwritable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "m.onnx", 4)
    for folder in ("", path / "below a file"):
        monkeypatch.setenv("BBRT_CACHE_DIR", str(folder))
        assert bbrt.load(path)([0]) == 4
    assert os.listdir() == ["m.onnx"]


def test_bytes_never_reach_the_disk(cache_folder, monkeypatch):
    monkeypatch.delattr("tempfile.TemporaryFile")
    proto = sketch("int64[n] i", "v = Neg(w) y = Gather(v, i)", {"w": np.ones(300_000, np.float32)})
    assert bbrt.load(proto)([0]) == bbrt.load(proto.SerializeToString())([0]) == -1
    assert not cache_folder.exists()


def test_concurrent_writers(tmp_path, cache_folder, dense):
    onnx.save(dense[0], tmp_path / "m.onnx")
    with ThreadPoolExecutor(8) as pool:
        for model in pool.map(bbrt.load, [tmp_path / "m.onnx"] * 8):
            assert_array_equal(model(dense[1]), dense[2])
    assert len(entries(cache_folder)) == 1 and not list(cache_folder.glob("*/.*"))
