"""Time a model on generated inputs, or on your own.

    bbrt bench net.onnx --shape x=1,3,224,224 --against onnxruntime

Generated floats are normal, integers are 1, and an open axis that --shape does not settle has size 1.
"""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import bbrt
from bbrt.cli.arrays import generate, read_inputs
from bbrt.cli.options import add_precision, add_shapes, add_skip_padding, add_threads, load, seconds
from bbrt.terminal import progress, show

Feed = Mapping[str, np.ndarray]

ROUNDS = 5  # the runtimes take turns, so that a machine's drift falls on both
SETTLING_SECONDS = 0.1  # for ONNX Runtime's threads to stop spinning
PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shapes(parser, "the shape of a generated input, as in x=1,3,224,224")
    parser.add_argument(
        "--input", action="append", default=[], metavar="[NAME=]FILE", help="an .npy or .npz to use as it is"
    )
    add_threads(parser)
    add_precision(parser)
    add_skip_padding(parser)
    parser.add_argument("--seconds", type=seconds, default=2.0, help="of timing for each runtime (default: 2)")
    parser.add_argument("--against", choices=["onnxruntime"], help="also time this runtime, and compare the outputs")
    parser.add_argument("--profile", action="store_true", help="show the time of each instruction and kernel")
    parser.add_argument("--trace", metavar="FILE", help="write the profile as a trace for ui.perfetto.dev")
    parser.add_argument("--json", action="store_true", help="print JSON")


def make_feed(model: bbrt.Model, options: argparse.Namespace) -> Feed:
    """An axis with no size of its own takes that of another axis of the same name."""
    feed, ports = read_inputs(options.input, model.program.inputs), {port.name: port for port in model.inputs}
    shapes = dict(options.shape) | {name: array.shape for name, array in feed.items() if name in ports}
    if unknown := shapes.keys() - ports.keys():
        raise bbrt.InputError(f"--shape names {min(unknown)!r}, but the inputs are {', '.join(map(repr, ports))}")
    sizes = {
        axis: size
        for name, shape in shapes.items()
        for axis, size in zip(ports[name].shape, shape)
        if isinstance(size, int)
    }
    random = np.random.default_rng(0)
    for name, port in ports.items():
        if name not in feed:
            if name not in shapes and port.shape == ("...",):
                raise bbrt.InputError(f"the rank of input {name!r} is not declared; give its shape with --shape")
            shape = [sizes.get(size, 1) if isinstance(size, str) else size for size in shapes.get(name, port.shape)]
            feed[name] = generate(port, shape, random)
    return feed


def open_onnxruntime(path: str, threads: int, feed: Feed) -> tuple[Callable[[Feed], Any], list[Any]]:
    """Its `run`, and its outputs for this feed."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its uploader would run beside the timing
    try:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        run = partial(onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run, None)
        return run, run(feed)
    except ImportError as error:
        raise bbrt.Error(f"--against needs `pip install onnxruntime`: {error}") from None
    except Exception as error:  # its errors share no narrower base
        raise bbrt.Error(f"ONNX Runtime cannot run {path!r}: {' '.join(str(error).split())}") from None


def difference(found: Any, expected: Any) -> float | None:
    """The largest difference between two outputs, or None if they differ by more than a number."""
    if isinstance(expected, dict):
        if found.keys() != expected.keys():
            return None
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        parts = [difference(*pair) for pair in zip(found, expected)]
        numbers = [part for part in parts if part is not None]
        return max(numbers, default=0.0) if len(numbers) == len(found) == len(expected) else None
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape or expected.dtype.kind in "OU":
        return 0.0 if np.array_equal(found, expected) else None
    differs = (found != expected) & ((found == found) | (expected == expected))
    largest = np.abs(found[differs].astype(float) - expected[differs].astype(float)).max(initial=0)
    return float(largest) if np.isfinite(largest) else None


def time_calls(runs: Mapping[str, Callable[[Feed], Any]], feed: Feed, duration: float) -> dict[str, dict[str, float]]:
    """Each runtime's count of calls, and their percentiles in microseconds."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            time.sleep(min(SETTLING_SECONDS, duration) if len(runs) > 1 else 0)
            run(feed)
            now = time.perf_counter()
            deadline = now + duration / ROUNDS
            while now <= deadline:
                started = time.perf_counter()
                run(feed)
                now = time.perf_counter()
                times[name].append(now - started)
    return {
        name: {"calls": len(samples), **dict(zip(PERCENTILES, np.percentile(samples, [*PERCENTILES.values()]) * 1e6))}
        for name, samples in times.items()
    }


def print_report(report: dict[str, Any]) -> None:
    show(*(f"input {name!r}: {shape}" for name, shape in report["inputs"].items()), f"threads: {report['threads']}", "")
    show(f"{'microseconds':12}" + "".join(f"{title:>12}" for title in [*PERCENTILES, "calls"]))
    for name, times in report["microseconds"].items():
        show(f"{name:12}" + "".join(f"{times[title]:12,.1f}" for title in PERCENTILES) + f"{times['calls']:12,}")
    if "speedup" in report:
        show("", f"bbrt runs at {report['speedup']:.2f}x the speed of onnxruntime")
        for name, largest in report["differences"].items():
            show(f"output {name!r} " + ("does not match" if largest is None else f"differs by at most {largest:.2g}"))


def execute(options: argparse.Namespace) -> None:
    model = load(options, shapes=None)
    feed = make_feed(model, options)
    report: dict[str, Any] = {"inputs": {name: list(feed[name].shape) for name in feed}, "threads": model.threads}
    runs: dict[str, Callable[[Feed], Any]] = {"bbrt": model.run}
    with progress("timing"):
        try:
            outputs = model.run(feed)
        except (bbrt.InputError, bbrt.RunError) as error:
            raise type(error)(f"{error} (the inputs were {report['inputs']}; see --shape and --input)") from None
        if options.against:
            runs[options.against], expected = open_onnxruntime(options.model, model.threads, feed)
            report["differences"] = {name: difference(outputs[name], value) for name, value in zip(outputs, expected)}
        report["microseconds"] = times = time_calls(runs, feed, options.seconds)
        if options.against:
            report["speedup"] = times[options.against]["p50"] / times["bbrt"]["p50"]
        profile = model.profile(feed) if options.profile or options.trace else None
    if profile and options.trace:
        Path(options.trace).write_text(json.dumps(profile.trace_events()))
    if options.json:
        if profile and options.profile:
            report["instructions"] = [timing._asdict() for timing in profile.instructions]
            report["kernels"] = [timing._asdict() for timing in profile.kernels]
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
        if options.profile:
            show("", *str(profile).split("\n"))
