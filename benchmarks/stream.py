"""Time distilgpt2's steps after a long past: as a stream, by plain calls, and in ONNX Runtime."""

import argparse
import statistics
import time
import tracemalloc
from collections.abc import Callable

import numpy as np

import bbrt
from benchmarks import exports, feeds
from benchmarks.command import restart_without_blas_overrides
from benchmarks.comparison import TOLERANCE
from benchmarks.feeds import Feed
from benchmarks.runtimes import Runner, Settings, open_onnxruntime
from benchmarks.timing import settle

POSITIONS = 1024  # that distilgpt2 has embeddings for
CARRY = dict(zip(feeds.cache_names("present"), feeds.cache_names("past")))

Step = Callable[[Feed], np.ndarray]


def carrying(runner: Runner, initial: Feed) -> Step:
    """Feeds the cache back in Python, as one does without streams."""
    cache = dict(initial)

    def step(feed: Feed) -> np.ndarray:
        logits, *present = runner.outputs(runner.run(feed | cache))
        cache.update(zip(CARRY.values(), present))
        return logits

    return step


def main() -> None:
    restart_without_blas_overrides()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stream", description=__doc__)
    parser.add_argument("--past", type=int, default=1000, help="tokens before the first step (default: 1000)")
    parser.add_argument("--steps", type=int, default=20, help="to time (default: 20)")
    parser.add_argument("--threads", type=int, default=1, help="for every runtime (default: 1)")
    options = parser.parse_args()
    if options.past < 0 or options.steps < 1 or options.past + options.steps + 2 > POSITIONS:
        parser.error(f"--past and --steps together must stay within {POSITIONS - 2}")
    path, initial = str(exports.distilgpt2()), feeds.decoding(1, [options.past])()[0]
    feed = {"input_ids": initial.pop("input_ids")}
    model = bbrt.compile(path, threads=options.threads)
    stream = model.stream(CARRY, initial)
    steps: dict[str, Step] = {
        "onnxruntime": carrying(open_onnxruntime(path, Settings(options.threads)), initial),
        "bbrt run": carrying(Runner(model.run, dict.values), initial),
        "bbrt stream": lambda feed: stream.run(feed)["logits"],
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(options.steps + 1):
        logits = []
        for name, step in steps.items():
            settle()
            start = time.perf_counter()
            logits.append(step(feed))
            times[name].append(time.perf_counter() - start)
            np.testing.assert_allclose(logits[-1], logits[0], atol=TOLERANCE * np.abs(logits[0]).max(), err_msg=name)
        feed = {"input_ids": logits[0].argmax(axis=-1)}
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    for name, median in medians.items():
        print(f"{name:12} {1000 * median:7.2f} ms per token {medians['onnxruntime'] / median:6.2f}x")
    for name in ("bbrt run", "bbrt stream"):
        tracemalloc.start()
        steps[name](feed)
        print(f"{name:12} {tracemalloc.get_traced_memory()[1] / 1e6:7.2f} MB of arrays made per token")
        tracemalloc.stop()


if __name__ == "__main__":
    main()
