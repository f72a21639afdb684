"""Opens a model in each runtime, with the same thread count, behind that runtime's ordinary Python call."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.feeds import Feed

Model = str | bytes  # a path, or the file's contents
Shapes = Mapping[str, tuple[int, ...]]
FIXED_OPENVINO = "ov_fixed"  # OpenVINO, compiled for the one shape that a workload has


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    precision: str = "f32"
    skip_padding: bool = False


@dataclass(frozen=True)
class Runner:
    run: Callable[[Feed], Any]  # what is timed, with no Python wrapper to blur calls of a microsecond
    outputs: Callable[[Any], Iterable[Any]]  # the arrays in what `run` returned, in the model's order


def open_bbrt(model: Model, settings: Settings) -> Runner:
    import bbrt

    compiled = bbrt.compile(
        model, threads=settings.threads, precision=settings.precision, skip_padding=settings.skip_padding
    )
    return Runner(compiled.run, dict.values)


def open_onnxruntime(model: Model, settings: Settings) -> Runner:
    """Always at float32: it has no bf16 mode on x86, and it is the reference for the outputs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return Runner(partial(session.run, None), list)


def open_openvino(model: Model, settings: Settings, shapes: Shapes | None = None) -> Runner:
    # Importing OpenVINO reports usage over the network unless its telemetry package cannot be imported.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    import openvino

    core = openvino.Core()
    options = {
        "INFERENCE_PRECISION_HINT": settings.precision,
        "INFERENCE_NUM_THREADS": settings.threads,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # or it rounds the rows that meet compressed weights to int8
        "PERFORMANCE_HINT": "LATENCY",
        # It would pin the calling thread, which the other runtimes share.
        "ENABLE_CPU_PINNING": False,
    }
    graph = core.read_model(model)
    if shapes:
        graph.reshape({name: openvino.PartialShape(list(shape)) for name, shape in shapes.items()})
    return Runner(core.compile_model(graph, "CPU", options), lambda result: result.to_tuple())


OPENERS: dict[str, Callable[[Model, Settings], Runner]] = {
    "bbrt": open_bbrt,
    "onnxruntime": open_onnxruntime,
    "openvino": open_openvino,
}


def sole_shapes(feeds: Sequence[Feed]) -> Shapes | None:
    """The shape of each input, if all the feeds agree on it."""
    first, *others = ({name: np.shape(value) for name, value in feed.items()} for feed in feeds)
    return first if all(other == first for other in others) else None


def open_runtime(name: str, model: Model, settings: Settings, feeds: Sequence[Feed]) -> Runner:
    if name == FIXED_OPENVINO:
        return open_openvino(model, settings, sole_shapes(feeds))
    return OPENERS[name](model, settings)
