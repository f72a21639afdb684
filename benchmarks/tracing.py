"""Check and time `bbrt.jit` beside NumPy and `jax.jit`, and time tracing itself.

JAX's arguments are on its device already, and its results stay there. It uses every core that the process may, and so
does bbrt; run under `taskset` for fewer.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import bbrt
from benchmarks.timing import median_seconds

TRACED_OPERATIONS = 10_000


class Library(NamedTuple):
    np: Any
    scan: Callable[..., Any]
    gradients: Callable[..., Any]


class Case(NamedTuple):
    name: str
    small: bool
    function: Callable[..., Any]  # of a library and the arguments
    arguments: tuple[Any, ...]


def formula(library: Library, x: Any, y: Any) -> Any:
    return library.np.tanh(x * y + 1) * library.np.exp(-x * x) + library.np.sqrt(abs(y))


def recurrence(library: Library, state: Any, xs: Any) -> Any:
    return library.scan(lambda state, x: (0.9 * state + library.np.tanh(state + x),) * 2, state, xs)[1]


def loss(np: Any, weights: Any, x: Any, targets: Any) -> Any:
    first, first_bias, second, second_bias = weights
    return ((np.maximum(x @ first + first_bias, 0) @ second + second_bias - targets) ** 2).mean()


def training_step(library: Library, weights: Any, x: Any, targets: Any) -> Any:
    return [w - 0.1 * gradient for w, gradient in zip(weights, library.gradients(weights, x, targets))]


def python_scan(step: Any, state: Any, xs: Any) -> Any:
    ys = np.empty_like(xs)
    for index, x in enumerate(xs):
        state, ys[index] = step(state, x)
    return state, ys


def backpropagate(weights: Any, x: Any, targets: Any) -> Any:
    first, first_bias, second, second_bias = weights
    hidden = np.maximum(x @ first + first_bias, 0)
    outer = (hidden @ second + second_bias - targets) * (2 / targets.size)
    inner = (outer @ second.T) * (hidden > 0)
    return x.T @ inner, inner.sum(axis=0), hidden.T @ outer, outer.sum(axis=0)


def cases() -> Iterator[Case]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    for small, count, width, (batch, inputs, hidden) in (
        (True, 256, 8, (32, 16, 32)),
        (False, 4_000_000, 4096, (512, 784, 512)),
    ):
        weights = [normal(inputs, hidden) / inputs, normal(hidden), normal(hidden, 10) / hidden, normal(10)]
        yield Case(f"formula on {count:,}", small, formula, (normal(count), normal(count)))
        yield Case(f"1,000-step scan of {width}", small, recurrence, (normal(width), normal(1000, width)))
        step = f"training step, {batch} x {inputs} x {hidden} x 10"
        yield Case(step, small, training_step, (weights, normal(batch, inputs), normal(batch, 10)))


def measure(case: Case, seconds: float) -> dict[str, float]:
    plain = functools.partial(case.function, Library(np, python_scan, backpropagate))
    ours = bbrt.jit(functools.partial(case.function, Library(np, bbrt.scan, bbrt.grad(functools.partial(loss, np)))))
    library = Library(jax.numpy, jax.lax.scan, jax.grad(functools.partial(loss, jax.numpy)))
    theirs, placed = jax.jit(functools.partial(case.function, library)), jax.device_put(case.arguments)
    runs = {
        "bbrt": lambda _: ours(*case.arguments),
        "NumPy": lambda _: plain(*case.arguments),
        "JAX": lambda _: jax.block_until_ready(theirs(*placed)),
    }
    for run in runs.values():
        for found, expected in zip(jax.tree.leaves(run({})), jax.tree.leaves(plain(*case.arguments)), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * abs(expected).max())
    return median_seconds(runs, [{}], seconds, os.cpu_count() or 1)


def call_overhead(seconds: float) -> float:
    x, jitted = np.ones(4, np.float32), bbrt.jit(lambda a, b: a + b)
    model = jitted.model(x, x)
    jitted(x, x)
    times = median_seconds({"jit": lambda _: jitted(x, x), "model": lambda _: model(x, x)}, [{}], seconds, 1)
    return times["jit"] - times["model"]


def tracing_seconds() -> float:
    def chain(x: Any) -> Any:
        for _ in range(TRACED_OPERATIONS // 2):
            x = np.tanh(x + 1)
        return x

    started = time.perf_counter()
    bbrt.trace(chain, bbrt.f32["n", 8])
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tracing", description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="to spend on each row")
    seconds = parser.parse_args().seconds
    print("| Function | bbrt, µs | NumPy, µs | JAX, µs | Against the faster |\n|---|---|---|---|---|")
    ratios: dict[bool, list[float]] = {True: [], False: []}
    for case in cases():
        times = measure(case, seconds)
        ratios[case.small].append(min(times["NumPy"], times["JAX"]) / times["bbrt"])
        cells = " | ".join(f"{1e6 * each:,.1f}" for each in times.values())
        print(f"| {case.name} | {cells} | {ratios[case.small][-1]:.2f}x |", flush=True)
    small, large = (statistics.geometric_mean(ratios[kind]) for kind in (True, False))
    print(f"\nGeometric mean: {small:.2f}x on small arrays, {large:.2f}x on large ones.")
    print(f"A jit call adds {1e9 * call_overhead(seconds):.0f} ns to its model's.")
    print(f"Tracing {TRACED_OPERATIONS:,} operations takes {tracing_seconds():.2f} s.")


if __name__ == "__main__":
    main()
