"""How a model shares its process: threads, stopping, fork and memory."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from processes import run_python
from sketches import sketch

import bbrt

W = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16
LAYERS = sketch("float[n,256] x", "p = MatMul(x, w) q = Tanh(p) y = MatMul(q, w)", {"w": W})
ENDLESS = 2**62
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def counter():
    body = """y = Loop(count, "", zero) <body = body (int64 i, bool go, int64 a) => (bool on, int64 b) {
        on = Identity(go) b = Add(a, i) }>"""
    return bbrt.compile(sketch("int64 count", body, {"zero": np.int64(0)}))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("process") / "m.bbrt"
    bbrt.compile(LAYERS).save(path)
    return path


def test_a_timeout_stops_an_endless_loop(counter):
    with pytest.raises(bbrt.Timeout, match="time limit"):
        counter.run({"count": ENDLESS}, timeout=0.01)
    assert counter.run({"count": 5}, timeout=60)["y"] == 10


def test_a_timeout_stops_one_long_instruction():
    model = bbrt.compile(
        sketch("float[n,4096] x", "y = MatMul(x, w)", {"w": np.ones((4096, 1024), np.float32)}), threads=1
    )
    x, y = np.zeros((20_000, 4096), np.float32), np.full((20_000, 1024), 7, np.float32)
    with pytest.raises(bbrt.Timeout):
        model.run({"x": x}, out={"y": y}, timeout=0.02)
    assert y[-1, -1] == 7


def test_an_instruction_that_runs_in_slices_is_whole():
    model = bbrt.compile(
        sketch("float[n,1024] x", "y = MatMul(x, w)", {"w": np.ones((1024, 1024), np.float32)}), threads=2
    )
    assert (model(np.ones((4001, 1024), np.float32)) == 1024).all()


def test_ctrl_c_stops_an_endless_loop(counter):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()  # needs the run to release the GIL
            counter.run({"count": ENDLESS}, timeout=60)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert counter(5) == 10


def test_run_async_can_be_cancelled_while_running_or_queued(counter):
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        tasks = [asyncio.create_task(counter.run_async({"count": ENDLESS})) for _ in range(2)]
        await asyncio.sleep(0.02)
        for task in reversed(tasks):
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        with pytest.raises(bbrt.Timeout):
            await counter.run_async({"count": ENDLESS}, timeout=0.01)
        with pytest.raises(bbrt.InputError, match="missing"):
            await counter.run_async({})
        return await counter.run_async({"count": 5})

    assert asyncio.run(main()) == {"y": 10}


def test_many_callers_and_trim_give_the_same_bits():
    alone, shared = bbrt.compile(LAYERS, threads=1), bbrt.compile(LAYERS, threads=3)

    def call(rows):
        if rows % 7 == 0:
            shared.trim()
        return shared(W[:rows])

    with ThreadPoolExecutor(8) as pool:
        for rows, y in enumerate(pool.map(call, range(200))):
            assert_array_equal(y, alone(W[:rows]))
    shared.trim()
    assert shared.scratch_bytes == 0


@on_linux
def test_a_forked_child_gets_its_own_pool_and_idle_workers_sleep(saved):
    code = """
        import os, sys, threading, time, warnings, numpy as np, bbrt
        warnings.simplefilter("ignore", DeprecationWarning)
        def threads():
            return set(os.listdir("/proc/self/task"))
        x, before = np.ones((200, 256), np.float32), threads()
        y = bbrt.load(sys.argv[1], threads=1)(x)
        assert threads() == before
        model, stop = bbrt.load(sys.argv[1], threads=3), threading.Event()
        model(x)
        workers = threads() - before
        def keep_running():
            while not stop.is_set():
                model(x)
        (busy := threading.Thread(target=keep_running)).start()
        for _ in range(10):
            if os.fork() == 0:
                os._exit(0 if np.array_equal(model(x), y) and len(threads()) == 3 else 1)
            assert os.wait()[1] == 0
        stop.set()
        busy.join()
        while any(open(f"/proc/self/task/{worker}/stat").read().split()[2] != "S" for worker in workers):
            time.sleep(0.01)
        print(len(workers))
    """
    assert run_python(code, saved) == "2\n"


@on_linux
def test_a_job_wakes_only_the_workers_that_it_wants(saved):
    code = """
        import os, sys, time, numpy as np, bbrt
        def switches():
            while any(open(f"/proc/self/task/{worker}/stat").read().split()[2] != "S" for worker in workers):
                time.sleep(0.01)
            return [[line for line in open(f"/proc/self/task/{worker}/status") if "ctxt" in line] for worker in workers]
        x, before = np.ones((400, 256), np.float32), set(os.listdir("/proc/self/task"))
        bbrt.load(sys.argv[1], threads=12)(x)
        workers = set(os.listdir("/proc/self/task")) - before
        for threads in (2, 7):
            start, model = switches(), bbrt.load(sys.argv[1], threads=threads)
            for _ in range(20):
                model(x)
                switches()
            print(len(workers), sum(old != new for old, new in zip(start, switches())))
    """
    assert run_python(code, saved) == "11 1\n11 6\n"


@on_linux
def test_memory_is_flat_and_falls_back_after_a_burst(saved):
    code = """
        import sys, threading, numpy as np, bbrt
        def megabytes():
            return int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
        model, x = bbrt.load(sys.argv[1], threads=1), np.ones((2000, 256), np.float32)
        shapes = np.random.default_rng(0).integers(0, 12, 10_000).tolist()
        feed, outs = {"x": x[:0]}, [{"y": x.copy()} for _ in range(40)]
        model(x)
        start = megabytes()
        for rows in shapes:
            model(x[:rows])
        for _ in range(300_000):
            model.run(feed)
        print(megabytes() - start)
        callers = [threading.Thread(target=model.run, args=({"x": x}, None, out)) for out in outs]
        [caller.start() for caller in callers], [caller.join() for caller in callers]
        print(megabytes() - start)
    """
    steady, after_burst = map(float, run_python(code, saved).split())
    assert steady < 2 and after_burst < 15  # forty arenas would be 80


def test_max_memory_refuses_before_allocating():
    model = bbrt.compile(LAYERS, threads=1, max_memory=1_000_000)
    for x in (np.zeros((600, 256), np.float32), np.broadcast_to(np.float32(0), (2**30, 256))):
        with pytest.raises(bbrt.RunError, match="over the limit of 1000000"):
            model(x)
        assert model.scratch_bytes == 0
    assert model(W).shape == W.shape


def test_what_other_shapes_left_behind_does_not_count_against_max_memory():
    proto = sketch(
        "float[n,256] x, float[m] z",
        "p = MatMul(x, w) q = MatMul(p, v) r = Squeeze(q, one) y = Concat<axis=0>(r, z)",
        {"w": W, "v": W[:, :1], "one": [1]},
    )
    model = bbrt.compile(proto, threads=1, max_memory=1_000_000)
    for rows, length in [(700, 1), (1, 200_000)] * 2:
        assert model(np.zeros((rows, 256), np.float32), np.zeros(length, np.float32)).shape == (rows + length,)


def test_a_failed_allocation_leaves_the_model_usable():
    model = bbrt.compile(sketch("int64[2] shape", "y = Expand(one, shape)", {"one": np.float32(1)}))
    for shape in ([2**23, 2**23], [2**62, 2**62]):
        with pytest.raises(bbrt.RunError, match=r"could not be allocated|too large"):
            model(shape)
        assert model([1, 2]).tolist() == [[1, 1]]
