"""Predict the speed-up on more cores than this machine may have, and check the prediction on those that it has.

Each job is divided as it would be for that many threads, and its pieces are timed one by one on a single core. The
costs of handing a job to a worker, and of waking one, are measured on two. Not modelled: a shared memory bus, data
that moves between cores' caches, and clocks that slow down under load. Separate calls show what those cost.
"""

import argparse
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import onnx.parser

import bbrt
from bbrt.runtime.options import thread_count
from bbrt.runtime.pool import MAX_SPINS, SPIN_NANOSECONDS
from benchmarks.feeds import Feed
from benchmarks.timing import seconds_per_call
from benchmarks.workloads import WORKLOADS

SMALL_JOBS = 50  # in the model that measures synchronisation
COST_ROUNDS = 201
SMALL_SHAPE = 64, 512  # just worth a second thread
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
    asleep_from: dict[int, float] = {}
    for clocks in jobs:
        sleepers = [thread for thread in range(1, len(clocks)) if elapsed > asleep_from.get(thread, 0)]
        delay = costs.waking * ((max(sleepers, default=0) + 1).bit_length() - 1)
        handover = costs.handover * (1 + FURTHER_HANDOVER * (len(clocks) - 2)) if len(clocks) > 1 else 0
        # The caller does the whole job if that is quicker than waiting.
        start = elapsed + handover + min(delay, sum(clocks) - max(clocks))
        elapsed = start + max(clocks)
        for thread, clock in enumerate(clocks):
            asleep_from[thread] = min(elapsed + SPIN_NANOSECONDS, start + clock + MAX_SPINS * SPIN_NANOSECONDS)
    return elapsed


def nanoseconds_after(before: Callable[[], object], model: bbrt.Model, feed: Feed) -> float:
    before()
    return 1e9 * seconds_per_call(model.run, [feed])


def speed_ups(alone: bbrt.Model, model: bbrt.Model, feed: Feed, costs: Costs, repeats: int) -> tuple[float, float]:
    """Predicted and measured. Each job counts at its quickest, since an interruption would hold up all its threads."""
    values = model.values_of(feed)
    rehearsals: dict[bbrt.Model, list[list[list[int]]]] = {alone: [], model: []}
    rests: dict[bbrt.Model, list[float]] = {alone: [], model: []}  # what is spent outside the jobs
    runs: dict[bbrt.Model, list[float]] = {alone: [], model: []}
    for _, each in itertools.product(range(repeats), (alone, model)):
        start = time.perf_counter_ns()
        rehearsals[each].append(each.rehearse(values))
        rests[each].append(time.perf_counter_ns() - start - sum(map(sum, rehearsals[each][-1])))
        if model.threads <= thread_count(None):
            runs[each].append(seconds_per_call(each.run, [feed]))
    base, predicted = (
        min(rests[each]) + job_nanoseconds([min(tries, key=max) for tries in zip(*rehearsals[each])], costs)
        for each in (alone, model)
    )
    return base / predicted, min(runs[alone]) / min(runs[model]) if runs[model] else math.nan


def side_by_side(alone: bbrt.Model, feed: Feed, threads: int, repeats: int) -> float:
    """The speed-up of separate one-thread calls: the most that these cores give, with all that they share."""
    seconds: dict[int, list[float]] = {1: [], threads: []}
    with ThreadPoolExecutor(threads) as callers:
        for _, count in itertools.product(range(repeats), seconds):
            seconds[count].append(seconds_per_call(lambda feeds: list(callers.map(alone.run, feeds)), [[feed] * count]))
    return threads * min(seconds[1]) / min(seconds[threads])


def measure_costs() -> Costs:
    """From what a run of small jobs takes on two threads beyond its work, with the worker spinning or asleep."""
    names = [f"x{number}" for number in range(SMALL_JOBS + 1)]
    nodes = " ".join(f"{y} = Softmax({x})" for x, y in itertools.pairwise(names))  # each thread keeps to its own rows
    graph = f"jobs (float{list(SMALL_SHAPE)} x0) => (float[?, ?] {names[-1]}) {{ {nodes} }}"
    model = bbrt.compile(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}'), threads=2)
    rows = np.ones(SMALL_SHAPE, np.float32)
    feed = {"x0": rows}
    handovers, wakings = [], []
    for _ in range(COST_ROUNDS):  # side by side, since the differences are small beside a machine's drift
        awake = nanoseconds_after(functools.partial(model.run, feed), model, feed)
        asleep = nanoseconds_after(functools.partial(time.sleep, 4e-9 * SPIN_NANOSECONDS), model, feed)
        jobs = model.rehearse([rows])
        assert all(len(clocks) == 2 for clocks in jobs), "the jobs are too small to be shared"
        handovers.append((awake - sum(map(max, jobs))) / SMALL_JOBS)
        wakings.append(asleep - awake)
    return Costs(max(statistics.median(handovers), 0), max(statistics.median(wakings), 0))


def main() -> None:
    workloads = {workload.name: workload for workload in WORKLOADS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50", "minilm_8x128"], help="of workloads")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 4, 8, 16, 32])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in workloads]:
        parser.error(f"nothing is called {', '.join(unknown)}; see python -m benchmarks --list")
    if thread_count(None) < 2 or min(options.repeats, *options.threads) < 1:
        parser.error("it needs two cores, and positive --threads and --repeats")
    costs = measure_costs()
    print(f"Handing a job to a worker takes {costs.handover / 1e3:.1f} us, and waking it {costs.waking / 1e3:.1f} us.")
    print(f"{'name':24} threads  predicted  measured  separate calls")
    for name in options.names:
        feed, alone = workloads[name].feeds()[0], bbrt.load(workloads[name].path(), threads=1)
        for threads in options.threads:
            predicted, measured = speed_ups(alone, alone.with_settings(threads, None, {}), feed, costs, options.repeats)
            check = ""
            if not math.isnan(measured):
                check = f" {measured:8.2f}x {side_by_side(alone, feed, threads, options.repeats):14.2f}x"
            print(f"{name:24} {threads:7} {predicted:9.2f}x{check}", flush=True)


if __name__ == "__main__":
    main()
