"""This machine's measured peaks, which set the floor under a workload's time."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.graphs import parse, weights
from benchmarks.runtimes import Settings, open_bbrt
from benchmarks.timing import seconds_per_call, settle


def _best_seconds(run: Callable[[Any], Any], argument: Any, calls: int) -> float:
    settle()
    deadline = time.perf_counter() + 0.5
    best = seconds_per_call(run, [argument] * calls)
    while time.perf_counter() < deadline:
        best = min(best, seconds_per_call(run, [argument] * calls))
    return best


def _bbrt_gflops() -> float:
    """A product whose packed weights stay in the L2 cache."""
    rows, size = 96, 256
    model = parse(f"float[n,{size}] x", "y = MatMul(x, weight)", {"weight": weights(size, size)})
    runner = open_bbrt(model.SerializeToString(), Settings(threads=1))
    return 2e-9 * rows * size**2 / _best_seconds(runner.run, {"x": weights(rows, size)}, calls=10)


def _blas_gflops() -> float:
    size = 768
    multiply = partial(np.matmul, weights(size, size), out=np.empty((size, size), np.float32))
    with threadpool_limits(1):
        return 2e-9 * size**3 / _best_seconds(multiply, weights(size, size), calls=1)


def peak_gflops() -> float:
    """The float32 rate of one thread: the better of bbrt's and that of NumPy's BLAS."""
    with suppress(Exception):  # a broken bbrt is reported beside each workload
        own = _bbrt_gflops()
        # BLAS would use the widest instructions, not the chosen ones.
        return own if os.environ.get("BBRT_ISA") else max(own, _blas_gflops())
    return _blas_gflops()


def memory_gigabytes_per_second(threads: int = 1) -> float:
    """The rate of reading an array that is far larger than the caches."""
    array = np.ones(256 * 2**20 // 4, np.int32)
    with ThreadPoolExecutor(threads) as pool:
        seconds = _best_seconds(lambda parts: list(pool.map(np.max, parts)), np.array_split(array, threads), calls=1)
    return 1e-9 * array.nbytes / seconds


@dataclass(frozen=True)
class Machine:
    gflops: float
    gigabytes_per_second: float

    @classmethod
    def measure(cls, threads: int) -> "Machine":
        return cls(peak_gflops() * min(threads, os.cpu_count() or 1), memory_gigabytes_per_second(threads))

    def floor_seconds(self, multiply_adds: float, moved_bytes: float) -> float:
        return 1e-9 * max(2 * multiply_adds / self.gflops, moved_bytes / self.gigabytes_per_second)
