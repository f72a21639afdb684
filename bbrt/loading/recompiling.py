"""What compiling a saved model again needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bbrt.errors import ModelError
from bbrt.runtime.encoding import decode
from bbrt.runtime.file import File
from bbrt.runtime.options import compiler_options

DEFAULTS: dict[str, Any] = {"shapes": {}, "precision": "f32", "seed": None, "optimize": True, "skip_padding": False}


def saved_options(saved: File) -> dict[str, Any]:
    if not len(saved.graph.description):
        raise ModelError(f"{saved.name} cannot be compiled again: it was saved without its graph")
    try:
        return DEFAULTS | compiler_options(**decode(saved.graph.description)["options"])
    except (ValueError, TypeError, LookupError) as error:
        raise saved.damaged(f"its options cannot be read: {error}") from None


@contextmanager
def needing_compiler(need: str) -> Iterator[None]:
    """Goes round an import of the compiler, whose packages a deployment with NumPy alone lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModelError(f"{need}, which needs onnx and protobuf ({error})") from error
