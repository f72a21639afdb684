"""`load` and `compile`. This package stands above the compiler and the runtime, and joins them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bbrt.errors import ModelError
from bbrt.loading.model import Model
from bbrt.loading.recompiling import DEFAULTS, needing_compiler, saved_options
from bbrt.runtime.file import File, is_bbrt
from bbrt.runtime.mapping import map_file
from bbrt.runtime.options import compiler_options, thread_count, whole_number

Shapes = Mapping[str, Sequence[int | str | None]]


def load(
    source: Any,
    *,
    shapes: Shapes | None = None,
    precision: str | None = None,
    bind: Mapping[str, Any] | None = None,
    threads: int | None = None,
    seed: int | None = None,
    max_memory: int | None = None,
    optimize: bool | None = None,
) -> Model:
    """Opens a model from a path to a .onnx or .bbrt file, the bytes of either, or an `onnx.ModelProto`.

    A .bbrt is used as it is, and an ONNX path is compiled once and then found in the cache. `compile` has the options.
    """
    return _open(source, compiler_options(shapes, precision, seed, optimize), threads, max_memory, bind, reuse=True)


def compile(
    source: Any,
    *,
    shapes: Shapes | None = None,
    precision: str | None = None,
    bind: Mapping[str, Any] | None = None,
    threads: int | None = None,
    seed: int | None = None,
    max_memory: int | None = None,
    optimize: bool | None = None,
) -> Model:
    """Like `load`, but always compiles: a .bbrt from the graph inside it, with its saved options as the defaults.

    `shapes` fixes or names the axes of inputs, as in `{"x": (1, 3, "h", "w")}`. `precision` is "f32" (the default) or
    "bf16". `threads` defaults to the CPUs that the process may use. `seed` makes random operators repeatable.
    `max_memory` limits the bytes that one call may allocate. `optimize=False` leaves out the optional rewrites.
    `bind` fills each slot, by name, with a module, an ONNX model or a Python function.
    """
    return _open(source, compiler_options(shapes, precision, seed, optimize), threads, max_memory, bind, reuse=False)


def verify(source: Any) -> None:
    """Checks every byte of a .bbrt against its checksums. `load` checks the weights of small files only."""
    saved = _open_file(source)
    if saved is None:
        raise ModelError("only a .bbrt file has checksums to verify")
    saved.verify()


def _path_of(source: Any) -> str | None:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else None


def _open_file(source: Any) -> File | None:
    if isinstance(source, File):
        return source
    if (path := _path_of(source)) is not None:
        data, name = map_file(path), repr(path)
    elif isinstance(source, bytes | bytearray | memoryview):
        data, name = np.frombuffer(bytes(source), np.uint8), "the model"
    else:
        return None
    return File(data, name) if is_bbrt(data) else None


def _open(
    source: Any, given: dict[str, Any], threads: int | None, max_memory: int | None, bind: Any, reuse: bool
) -> Model:
    if not isinstance(bind := {} if bind is None else bind, Mapping):
        raise ModelError(f"bind maps the names of slots to what fills them; found a {type(bind).__name__}")
    saved = _open_file(source)
    if reuse and saved and saved.is_current and (not given or given.items() <= saved_options(saved).items()):
        return Model(saved.program(), threads, max_memory, saved.graph, bind)
    thread_count(threads)  # a mistake in these should not wait for the compile
    if max_memory is not None:
        whole_number("max_memory", max_memory, 1)
    if reuse and saved and not saved.is_current:
        import logging

        logging.getLogger("bbrt").warning(
            "%s was compiled for other kernels, so its graph is compiled again; `bbrt compile` updates it", saved.name
        )
    options = (saved_options(saved) if saved else DEFAULTS) | given
    path, entry = _path_of(source), None
    if reuse and path is not None and not bind:
        from bbrt.loading.cache import Entry

        entry = Entry(path, options)
        if found := entry.find():
            return Model(found.program(), threads, max_memory, found.graph)
    if saved:
        need = f"{saved.name} is for another version of bbrt or other options, so `bbrt compile` must update it"
    else:
        need = "this is not a .bbrt file, so it has to be compiled"
    with needing_compiler(need):
        from bbrt.compiler.saving import saved_graph

    graph = saved_graph.recover(saved) if saved else saved_graph.read_model(source)
    graph = saved_graph.fill_slots(graph, bind)
    if entry:
        entry.depend_on(graph.data_files)
    program, kept = saved_graph.compile_with_graph(graph, options)
    if entry and (stored := entry.store(program, kept)):
        return Model(stored.program(), threads, max_memory, stored.graph)
    program, kept = saved_graph.detach(graph, program, kept, may_use_disk=path is not None)
    return Model(program, threads, max_memory, kept, bind)
