"""Times several runtimes in alternating rounds, so that a machine's drift falls on all of them alike."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.feeds import Feed

Run = Callable[[Feed], Any]

FEWEST_ROUNDS = 5
PLANNED_ROUNDS = 15
LONGEST_SETTLING = 1.0


def seconds_per_call(run: Callable[[Any], Any], arguments: Sequence[Any]) -> float:
    gc.disable()
    try:
        start = time.perf_counter()
        for argument in arguments:
            run(argument)
        return (time.perf_counter() - start) / len(arguments)
    finally:
        gc.enable()


def settle() -> None:
    """Sleep until this process is idle: thread pools spin after a call, on the cores that the next runtime needs."""
    # Longer than a scheduler tick, since other threads' CPU time may be counted only then.
    pause = 0.012
    deadline = time.perf_counter() + LONGEST_SETTLING
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return


def median_seconds(runs: Mapping[str, Run], feeds: Sequence[Feed], seconds: float, threads: int) -> dict[str, float]:
    """Each warmed-up runtime's median time per call, after about `seconds` in all. A round covers every feed."""
    if not runs:
        return {}
    round_seconds = seconds / (PLANNED_ROUNDS * len(runs))
    samples: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < FEWEST_ROUNDS or time.perf_counter() < deadline:
        for name, run in runs.items():
            if threads > 1:
                settle()
            estimate = min(samples[name] or [seconds_per_call(run, feeds)])
            if estimate < round_seconds:
                run(feeds[-1])  # wakes its threads and refills the caches; a long call does not notice either
            passes = max(1, round(round_seconds / (estimate * len(feeds))))
            samples[name].append(seconds_per_call(run, list(feeds) * passes))
        rounds += 1
    return {name: statistics.median(values) for name, values in samples.items()}
