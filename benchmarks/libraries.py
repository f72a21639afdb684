"""Check that libraries written for ONNX Runtime give the same answers on bbrt.ort, and time each job on both.

docs/onnxruntime.md says how to install them.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks.command import restart_without_blas_overrides
from benchmarks.comparison import TOLERANCE, difference
from benchmarks.library_tasks import TASKS, Job
from benchmarks.timing import settle

RUNTIMES = ("onnxruntime", "bbrt")

job: Job  # in a worker


def start(name: str, runtime: str) -> dict[str, Any]:
    """In a fresh worker: loads the library on one runtime, and returns its first answers."""
    global job
    if runtime == "bbrt":
        import bbrt.ort

        bbrt.ort.install()
    np.random.seed(0)
    job = TASKS[name]()
    answers = {key: np.asarray(answer) for key, answer in job().items()}
    if not all(answer.size for answer in answers.values()):
        raise RuntimeError(f"{name} found nothing on {runtime}")
    if (sys.modules["onnxruntime"].__name__ == "bbrt.ort") != (runtime == "bbrt"):
        raise RuntimeError(f"{name} did not run on {runtime}")
    settle()
    return answers


def time_job() -> float:
    started = time.perf_counter()
    job()
    seconds = time.perf_counter() - started
    settle()
    return seconds


def compare(name: str, rounds: int) -> tuple[float, list[float]]:
    """The largest difference, and each runtime's median time. The runtimes take turns, each in its own process."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in RUNTIMES]
        expected, found = (worker.submit(start, name, runtime).result() for worker, runtime in zip(workers, RUNTIMES))
        times = [[worker.submit(time_job).result() for worker in workers] for _ in range(rounds)]
    worst = max(difference(found[key], expected[key]) for key in expected)
    return worst, [statistics.median(column) for column in zip(*times)]


def main() -> int:
    restart_without_blas_overrides()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(TASKS)}")
    parser.add_argument("--rounds", type=int, default=7, help="of timing (default: %(default)s)")
    options = parser.parse_args()
    if options.rounds < 1 or not set(options.names) <= set(TASKS):
        parser.error(f"--rounds must be positive, and the names are {', '.join(TASKS)}")
    print("| Library | ONNX Runtime, ms | bbrt, ms | Gain | Difference |\n|---|--:|--:|--:|--:|")
    status = 0
    for name in options.names or TASKS:
        try:
            worst, (theirs, ours) = compare(name, options.rounds)
        except Exception as error:
            print(f"| {name} | | | | failed: {error!r} |", flush=True)
            status = 1
            continue
        verdict = f"{worst:.0e}" if worst <= TOLERANCE else f"WRONG: {worst:.0e}"
        print(f"| {name} | {theirs * 1000:.1f} | {ours * 1000:.1f} | {theirs / ours:.2f}x | {verdict} |", flush=True)
        status |= worst > TOLERANCE
    return status


if __name__ == "__main__":
    sys.exit(main())
