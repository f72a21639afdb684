"""Predict the speed-up on more cores than this machine may have, and check the prediction on those that it has.

Each job is divided as it would be for that many threads, and its pieces are timed one by one on a single core. The
costs of handing a job to a worker, and of waking one, are measured on two. Not modelled: a shared memory bus, data
that moves between cores' caches, and clocks that slow down under load.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx.parser

import bbrt
from bbrt.runtime.options import thread_count
from bbrt.runtime.pool import SPIN_NANOSECONDS
from benchmarks.feeds import Feed
from benchmarks.timing import seconds_per_call
from benchmarks.workloads import WORKLOADS

SMALL_JOBS = 50  # in the model that measures synchronisation
SMALL_SHAPE = 32, 512  # just worth a second thread
# A handover is at least four transfers of a cache line in a row. A further worker adds two, in the caller's loops.
FURTHER_HANDOVER = 0.5


@dataclass(frozen=True)
class Costs:
    """In nanoseconds, for one worker."""

    handover: float
    waking: float


def job_nanoseconds(jobs: Sequence[Sequence[float]], costs: Costs) -> float:
    """From how long each thread works on each job. Sleepers wake each other, as a tree."""
    elapsed = 0.0
    idle_since: dict[int, float] = {}
    for clocks in jobs:
        sleepers = [
            thread for thread in range(1, len(clocks)) if elapsed - idle_since.get(thread, 0) > SPIN_NANOSECONDS
        ]
        delay = costs.waking * ((max(sleepers, default=0) + 1).bit_length() - 1)
        handover = costs.handover * (1 + FURTHER_HANDOVER * (len(clocks) - 2)) if len(clocks) > 1 else 0
        # The caller does the whole job if that is quicker than waiting.
        start = elapsed + handover + min(delay, sum(clocks) - max(clocks))
        idle_since |= {thread: start + clock for thread, clock in enumerate(clocks)}
        elapsed = start + max(clocks)
    return elapsed


def predicted_nanoseconds(model: bbrt.Model, feed: Feed, costs: Costs, repeats: int) -> float:
    values = model.values_of(feed)
    rehearsals, rests = [], []
    for _ in range(repeats):
        start = time.perf_counter_ns()
        rehearsals.append(model.rehearse(values))
        rests.append(time.perf_counter_ns() - start - sum(map(sum, rehearsals[-1])))
    # A job lasts as long as its slowest thread, so one interruption in any of them would count in full.
    jobs = [sorted(attempts, key=max)[repeats // 2] for attempts in zip(*rehearsals, strict=True)]
    return statistics.median(rests) + job_nanoseconds(jobs, costs)


def measured_nanoseconds(model: bbrt.Model, feed: Feed, repeats: int, before: Callable[[], object]) -> float:
    samples = []
    for _ in range(repeats):
        before()
        samples.append(1e9 * seconds_per_call(model.run, [feed]))
    return statistics.median(samples)


def measure_costs() -> Costs:
    """From what a run of small jobs takes on two threads beyond its work, with the worker spinning or asleep."""
    names = [f"x{number}" for number in range(SMALL_JOBS + 1)]
    nodes = " ".join(f"{y} = Softmax({x})" for x, y in itertools.pairwise(names))  # each thread keeps to its own rows
    graph = f"jobs (float{list(SMALL_SHAPE)} x0) => (float[?, ?] {names[-1]}) {{ {nodes} }}"
    model = bbrt.compile(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}'), threads=2)
    rows = np.ones(SMALL_SHAPE, np.float32)
    feed = {"x0": rows}
    awake = measured_nanoseconds(model, feed, 101, functools.partial(model.run, feed))
    asleep = measured_nanoseconds(model, feed, 101, functools.partial(time.sleep, 3e-9 * SPIN_NANOSECONDS))
    work = statistics.median(sum(map(max, model.rehearse([rows]))) for _ in range(101))
    return Costs(max(awake - work, 0) / SMALL_JOBS, max(asleep - awake, 0))


def main() -> None:
    workloads = {workload.name: workload for workload in WORKLOADS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50", "minilm_8x128"], help="of workloads")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 4, 8, 16, 32])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    cores = thread_count(None)
    if unknown := [name for name in options.names if name not in workloads]:
        parser.error(f"nothing is called {', '.join(unknown)}; see python -m benchmarks --list")
    if cores < 2 or min(options.repeats, *options.threads) < 1:
        parser.error("it needs two cores, and positive --threads and --repeats")
    costs = measure_costs()
    print(f"Handing a job to a worker takes {costs.handover / 1e3:.1f} us, and waking it {costs.waking / 1e3:.1f} us.")
    print(f"{'name':24} threads  predicted  measured")
    for name in options.names:
        feed, alone = workloads[name].feeds()[0], bbrt.load(workloads[name].path(), threads=1)
        alone.run(feed)
        for threads in options.threads:
            model = alone.with_settings(threads, None, {})
            model.rehearse(model.values_of(feed))
            base = measured_nanoseconds(alone, feed, options.repeats, lambda: None)
            line = f"{name:24} {threads:7} {base / predicted_nanoseconds(model, feed, costs, options.repeats):9.2f}x"
            if threads <= cores:
                line += f" {base / measured_nanoseconds(model, feed, options.repeats, lambda: None):8.2f}x"
            print(line, flush=True)


if __name__ == "__main__":
    main()
