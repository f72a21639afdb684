"""Files that change or are damaged: the caller gets the right answer or a clear error, and the cache heals."""

import contextlib
import os
import pickle
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from processes import run_python
from role_programs import parts_of
from sketches import sketch

import bbrt
from bbrt.compiler.saving import saved_graph
from bbrt.loading import cache
from bbrt.runtime import mapping

SIZE = 200_000
EVERY = np.arange(SIZE)


def proto_of(value):
    """It has a constant that is the file's own tensor, and one that is computed from an original."""
    weights = {"w": np.full(SIZE, value, np.float32), "v": np.full(SIZE, -value, np.float32)}
    return sketch("int64[n] i", "u = Neg(v) a = Gather(w, i) b = Gather(u, i) y = Min(a, b)", weights)


def gives(model, value):
    return (model(EVERY) == value).all()


def flip(path, position):
    """Leaves the size and the time of modification as they were."""
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(position % status.st_size)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 0x40]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(b"\x7f" * os.path.getsize(path))


CHANGES = pytest.mark.parametrize(
    "change",
    [lambda path: shutil.copyfile(__file__, path), lambda path: os.truncate(path, 0), overwrite, os.unlink],
    ids=["cp", "truncate", "overwrite", "unlink"],
)
PLACES = (9, 13, 70, 400, 500_000, 1_200_000, -1)  # the checksums, extents, op list, both constants and the original


@pytest.fixture(params=["on", "off", "unwritable"])
def any_cache(request, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    if request.param != "on":
        monkeypatch.setenv("BBRT_CACHE_DIR", "" if request.param == "off" else f"{__file__}/below a file")


@pytest.fixture
def saved(tmp_path):
    bbrt.compile(proto_of(1)).save(tmp_path / "m.bbrt")
    return tmp_path / "m.bbrt"


@pytest.fixture
def exported(tmp_path):
    onnx.save(proto_of(1), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.fixture
def leases(tmp_path):
    (probe := tmp_path / "probe").write_bytes(bytes(mapping.MAPPED_BYTES))
    if sys.platform != "linux" or file_behind(mapping.Snapshots().read(str(probe))) is None:
        pytest.skip("this file system grants no leases")


def file_behind(array):
    """The inode that an array is mapped from, if any."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return int(line.split()[4]) or None


def cached(folder):
    (path,) = [*folder.glob("*/*.bbrt"), *folder.glob("*/*.copy")]
    return path


@CHANGES
def test_a_loaded_file_may_change(saved, any_cache, change):
    model, contents = bbrt.load(saved), saved.read_bytes()
    change(saved)
    assert gives(model, 1) and gives(pickle.loads(pickle.dumps(model)), 1)
    model.save(saved)
    assert saved.read_bytes() == contents


@CHANGES
def test_a_file_that_is_open_for_writing_may_change_too(saved, any_cache, change):
    with open(saved, "r+b"):
        model = bbrt.load(saved)
        change(saved)
    assert gives(model, 1)


@CHANGES
@pytest.mark.parametrize("source", ["saved", "exported"])
def test_a_loaded_file_of_the_cache_may_change(request, source, cache_folder, leases, change):
    model = bbrt.load(path := request.getfixturevalue(source))
    change(cached(cache_folder))
    assert gives(model, 1) and gives(bbrt.load(path), 1)


def test_calls_go_on_while_files_are_deployed(saved, tmp_path, any_cache):
    bbrt.compile(proto_of(2)).save(tmp_path / "2.bbrt")
    shutil.copyfile(saved, tmp_path / "1.bbrt")
    for old, new in [(1, 2), (2, 1)] * 3:
        model = bbrt.load(saved, threads=2)
        (deploy := threading.Thread(target=shutil.copyfile, args=(tmp_path / f"{new}.bbrt", saved))).start()
        while deploy.is_alive():
            assert gives(model, old)
        assert gives(model, old) and gives(bbrt.load(saved), new)


def test_a_load_in_the_middle_of_a_copy_is_refused(saved, any_cache):
    contents = saved.read_bytes()
    with open(saved, "wb", buffering=0) as file:
        file.write(contents[:1_000_000])
        with pytest.raises(bbrt.ModelError, match=r"m\.bbrt' is truncated"):
            bbrt.load(saved)
        file.write(contents[1_000_000:])
    assert gives(bbrt.load(saved), 1)


def test_workers_share_one_mapping(saved, any_cache, leases):
    first, second = (file_behind(max(bbrt.load(saved).program.constants, key=len)) for _ in range(2))
    assert first == second is not None


def test_they_share_with_neither_a_lease_nor_a_writable_cache(saved, tmp_path, monkeypatch, leases):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with open(saved, "r+b"):  # which rules out a lease
        monkeypatch.setenv("BBRT_CACHE_DIR", "")
        assert gives(bbrt.load(saved), 1) and not list(tmp_path.glob("*/*.copy"))
        monkeypatch.setenv("BBRT_CACHE_DIR", str(saved / "below a file"))
        inodes = {file_behind(max(bbrt.load(saved).program.constants, key=len)) for _ in range(2)}
    assert inodes == {cached(tmp_path).stat().st_ino}


def test_they_go_on_sharing_the_caches_copy_after_a_deployment(saved, cache_folder, leases):
    model = bbrt.load(saved)
    overwrite(saved)
    assert file_behind(max(model.program.constants, key=len)) == cached(cache_folder).stat().st_ino


def test_a_forked_worker_guards_its_own_mapping(saved, leases, monkeypatch):
    monkeypatch.setenv("BBRT_CACHE_DIR", "")
    code = """
        import os, sys, threading, warnings, bbrt
        warnings.simplefilter("ignore", DeprecationWarning)
        models, (reader, writer) = [], os.pipe()
        (loader := threading.Thread(target=lambda: models.append(bbrt.load(sys.argv[1])))).start()
        loader.join()
        if os.fork() == 0:
            is_shared = sys.argv[1] in open("/proc/self/maps").read()
            os.write(writer, b"1")
            while os.path.getsize(sys.argv[1]):
                os.sched_yield()
            os._exit(0 if is_shared and models[0]([199_999]) == 1 else 1)
        os.read(reader, 1)
        os.truncate(sys.argv[1], 0)
        print(os.wait()[1], models[0]([199_999]))
    """
    assert run_python(code, saved) == "0 [1.]\n"


def test_a_daemon_may_close_every_descriptor(saved, leases, monkeypatch):
    monkeypatch.setenv("BBRT_CACHE_DIR", "")
    code = """
        import os, sys, bbrt
        model = bbrt.load(sys.argv[1])
        os.closerange(3, 100)
        reused = [os.open(os.devnull, os.O_RDONLY) for _ in range(10)]
        os.truncate(sys.argv[1], 0)
        print(model([199_999]))
        del model
        list(map(os.fstat, reused))
    """
    assert run_python(code, saved) == "[1.]\n"


def test_a_process_that_was_too_late_to_copy_says_so(saved, leases, monkeypatch):
    """Linux takes the lease from a process that stays stopped for 45 seconds. Unlocking it does the same."""
    monkeypatch.setenv("BBRT_CACHE_DIR", "")
    code = """
        import fcntl, os, signal, sys, bbrt, pytest
        model = bbrt.load(sys.argv[1])
        (held,) = [n for n in range(3, 20) if os.path.realpath(f"/proc/self/fd/{n}") == sys.argv[1]]
        number = fcntl.fcntl(held, fcntl.F_GETSIG)
        fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        os.truncate(sys.argv[1], 0)
        signal.raise_signal(number)
        pytest.raises(bbrt.ModelError, model, [199_999]).match("was overwritten .* load it again")
        pytest.raises(bbrt.ModelError, model.save, sys.argv[1]).match("damaged")
    """
    assert run_python(code, saved) == ""


def test_many_models_leave_the_application_its_descriptors(saved, any_cache):
    code = """
        import os, resource, sys, bbrt
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        models = [bbrt.load(sys.argv[1]) for _ in range(50)]
        opened = [open(os.devnull) for _ in range(25)]
        os.truncate(sys.argv[1], 0)
        print(sum(model([199_999]) for model in models))
    """
    assert run_python(code, saved) == "[50.]\n"


@CHANGES
def test_a_loaded_part_may_change(tmp_path, any_cache, change):
    weights = np.ones((2, SIZE), np.float32)

    def program(x):
        with bbrt.Role("a"):
            return (x @ weights).sum()

    parts_of(program, bbrt.f32[1, 2])["a"].save(path := tmp_path / "a.part")
    part, contents = bbrt.Part.load(path), path.read_bytes()
    flip(path, len(contents) // 2)
    with pytest.raises(bbrt.ModelError, match="is damaged"):
        bbrt.Part.load(path)
    change(path)
    node = bbrt.Node(part, "a", {})
    node.invoke([[1, 2]])
    assert node.poll(0)[0].value == 3 * SIZE
    part.save(path)
    assert path.read_bytes() == contents


def test_one_flipped_bit_is_found_after_a_good_load(saved, any_cache):
    for position in PLACES:
        assert gives(bbrt.load(saved), 1)
        flip(saved, position)
        for load in (bbrt.load, bbrt.compile, lambda path: bbrt.load(path.read_bytes())):
            with pytest.raises(bbrt.ModelError, match="is damaged"):
                load(saved)
        flip(saved, position)


@pytest.mark.parametrize("source", ["saved", "exported"])
def test_the_cache_heals(request, source, cache_folder):
    bbrt.load(path := request.getfixturevalue(source))
    contents = cached(cache_folder).read_bytes()
    for position in PLACES:
        flip(cached(cache_folder), position)
        assert gives(bbrt.load(path), 1)
        assert cached(cache_folder).read_bytes() == contents


def test_its_notes_heal(tmp_path, cache_folder, compiles, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_NANOSECONDS", -(10**9))
    onnx.save(proto_of(1), path := tmp_path / "m.onnx", save_as_external_data=True, location="data")
    bbrt.load(path)
    notes = list(cache_folder.glob("*/*.note"))
    assert len(notes) == 4  # the key, two digests and the data file's name
    for note in notes:
        note.write_bytes(bytes(note.stat().st_size))
        assert gives(bbrt.load(path), 1)
        count = len(compiles)
        assert gives(bbrt.load(path), 1) and len(compiles) == count


def test_damage_that_no_clock_shows_never_spoils_an_entry(exported, cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_NANOSECONDS", -(10**9))
    monkeypatch.setattr(cache, "identity", lambda status: ())
    bbrt.load(exported)
    cached(cache_folder).unlink()
    good = shutil.copyfile(exported, exported.with_name("good.onnx"))
    onnx.save(proto_of(2), exported)
    assert gives(bbrt.load(exported), 2) and gives(bbrt.load(good), 1)


def test_files_of_one_identity_are_told_apart_by_their_paths(exported, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_NANOSECONDS", -(10**9))
    monkeypatch.setattr(cache, "identity", lambda status: ())
    onnx.save(proto_of(2), other := exported.with_name("other.onnx"))
    assert gives(bbrt.load(exported), 1) and gives(bbrt.load(other), 2)


def test_saving_and_pickling_do_not_launder_damage(saved):
    buffers = []
    data = pickle.dumps(bbrt.load(saved), 5, buffer_callback=buffers.append)
    model = pickle.loads(data, buffers=buffers)  # it uses the buffer in place
    buffers[0].raw()[-1] ^= 1
    for use in (lambda: model.save(saved), lambda: pickle.dumps(model), lambda: pickle.loads(data, buffers=buffers)):
        with pytest.raises(bbrt.ModelError, match="is damaged"):
            use()
    assert gives(bbrt.load(saved), 1)


@CHANGES
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("has_writer", [False, True])
def test_a_source_may_change_while_it_is_compiled(tmp_path, monkeypatch, any_cache, change, external, has_writer):
    onnx.save(proto_of(1), path := tmp_path / "m.onnx", save_as_external_data=external, location="data")
    changed, compile_program = tmp_path / "data" if external else path, saved_graph.compile_program
    monkeypatch.setattr(mapping, "SPILLED_BYTES", 1)
    monkeypatch.setattr(saved_graph, "compile_program", lambda *given: (change(changed), compile_program(*given))[1])
    with open(changed, "r+b") if has_writer else contextlib.nullcontext():  # which rules out a lease
        assert gives(bbrt.load(path), 1)


def test_an_old_graph_is_not_given_new_weights(tmp_path, monkeypatch):
    onnx.save(proto_of(1), path := tmp_path / "m.onnx", save_as_external_data=True, location="data")
    read = mapping.Snapshots.read

    def deploy_between_the_files(snapshots, name):
        if name.endswith("data"):
            onnx.save(sketch("float x", "y = Neg(x)"), path)
        return read(snapshots, name)

    monkeypatch.setattr(mapping.Snapshots, "read", deploy_between_the_files)
    with pytest.raises(bbrt.ModelError, match=r"m\.onnx' changed while the model was being read"):
        bbrt.compile(path)
