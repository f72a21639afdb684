"""`load` and `compile`. This package stands above the compiler and the runtime, and joins them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bbrt.errors import ModelError
from bbrt.loading.model import Model
from bbrt.loading.store import find_store, open_shared
from bbrt.runtime.file import MAGIC, File, is_bbrt
from bbrt.runtime.mapping import OpenFile, Snapshots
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
    skip_padding: bool | None = None,
) -> Model:
    """Opens a model from a path to a .onnx or .bbrt file, the bytes of either, or an `onnx.ModelProto`.

    A .bbrt is used as it is, and an ONNX path is compiled once and then found in the cache. `compile` has the options.
    """
    return open_model(
        source, compiler_options(shapes, precision, seed, optimize, skip_padding), threads, max_memory, bind, reuse=True
    )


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
    skip_padding: bool | None = None,
) -> Model:
    """Like `load`, but always compiles: a .bbrt from the graph inside it, with its saved options as the defaults.

    `shapes` fixes or names the axes of inputs, as in `{"x": (1, 3, "h", "w")}`. `precision` is "f32" (the default),
    "bf16" or "int8". `threads` defaults to the CPUs that the process may use. `seed` makes random operators repeatable.
    `max_memory` limits the bytes that one call may allocate. `optimize=False` leaves out the optional rewrites.
    With `skip_padding`, positions whose attention mask is 0 are not computed, and come out as zeros.
    `bind` fills each slot, by name, with a module, an ONNX model or a Python function.
    """
    return open_model(
        source,
        compiler_options(shapes, precision, seed, optimize, skip_padding),
        threads,
        max_memory,
        bind,
        reuse=False,
    )


def verify(source: Any) -> bool:
    """Whether this is a .bbrt. If so, it checks the file itself, where `load` may check the cache's copy of it."""
    return _open_file(source, may_cache=False) is not None


def _path_of(source: Any) -> str | None:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else None


def _open_file(source: Any, may_cache: bool) -> File | None:
    if isinstance(source, File):
        return source
    if (path := _path_of(source)) is not None:
        with OpenFile(path) as file:
            if not is_bbrt(file.start(len(MAGIC))):
                return None
            if may_cache:
                return open_shared(file, lambda data: File(data, repr(path)))
            return File(file.contents(), repr(path))
    if isinstance(source, bytes | bytearray | memoryview) and is_bbrt(data := np.frombuffer(bytes(source), np.uint8)):
        return File(data, "the model")
    return None


def _was_compiled_with(saved: File, options: dict[str, Any]) -> bool:
    from bbrt.loading.recompiling import saved_options  # which the usual start-up does not wait for

    return options.items() <= saved_options(saved).items()


def open_model(
    source: Any, given: dict[str, Any], threads: int | None, max_memory: int | None, bind: Any, reuse: bool
) -> Model:
    if not isinstance(bind := {} if bind is None else bind, Mapping):
        raise ModelError(f"bind maps the names of slots to what fills them; found a {type(bind).__name__}")
    saved = _open_file(source, may_cache=reuse)
    if reuse and saved and saved.is_current and (not given or _was_compiled_with(saved, given)):
        return Model(saved.program(), threads, max_memory, saved.graph, bind)
    from bbrt.loading.recompiling import DEFAULTS, needing_compiler, saved_options

    thread_count(threads)  # a mistake in these should not wait for the compile
    if max_memory is not None:
        whole_number("max_memory", max_memory, 1)
    if reuse and saved and not saved.is_current:
        import logging

        logging.getLogger("bbrt").warning(
            "%s was compiled for other kernels, so its graph is compiled again; `bbrt compile` updates it", saved.name
        )
    options = (saved_options(saved) if saved else DEFAULTS) | given
    path, entry, snapshots = _path_of(source), None, Snapshots()
    if reuse and path is not None and not bind and (store := find_store()):
        from bbrt.loading.cache import Entry

        entry = Entry(store, saved or path, options, snapshots)
        if found := entry.find():
            return Model(found.program(), threads, max_memory, found.graph)
    if saved:
        need = f"{saved.name} is for another version of bbrt or other options, so `bbrt compile` must update it"
    else:
        need = "this is not a .bbrt file, so it has to be compiled"
    with needing_compiler(need):
        from bbrt.compiler.saving import saved_graph

    graph = saved_graph.recover(saved) if saved else saved_graph.read_model(source, snapshots)
    graph = saved_graph.fill_slots(graph, bind)
    program, kept = saved_graph.compile_with_graph(graph, options)
    if entry and (stored := entry.store(program, kept, graph.data_files)):
        return Model(stored.program(), threads, max_memory, stored.graph)
    program, kept = saved_graph.detach(graph, program, kept, may_use_disk=path is not None)
    return Model(program, threads, max_memory, kept, bind)
