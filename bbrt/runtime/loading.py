"""`load` and `compile`: the one place where the runtime reaches the compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from bbrt.runtime.model import Model


def compile(
    source: Any,
    *,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    precision: str = "f32",
    threads: int | None = None,
    seed: int | None = None,
    max_memory: int | None = None,
    optimize: bool = True,
) -> Model:
    """Compiles an ONNX model, given as a path, bytes or a ModelProto."""
    from bbrt.compiler import Options, compile_program

    return Model(compile_program(source, Options(shapes or {}, precision, seed, optimize)), threads, max_memory)


load = compile
