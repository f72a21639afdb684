"""bbrt: a CPU runtime for ONNX models. Names are imported when first used, to keep start-up short."""

import importlib
from typing import TYPE_CHECKING, Any

from bbrt.errors import Error, InputError, ModelError, RunError, Timeout

if TYPE_CHECKING:
    from bbrt.compiler import infer_shapes as infer_shapes
    from bbrt.runtime.loading import compile as compile
    from bbrt.runtime.loading import load as load
    from bbrt.runtime.model import Model as Model

__version__ = "0.1.0"

_HOMES = {
    "load": "bbrt.runtime.loading",
    "compile": "bbrt.runtime.loading",
    "Model": "bbrt.runtime.model",
    "infer_shapes": "bbrt.compiler",
}
__all__ = ["Error", "InputError", "ModelError", "RunError", "Timeout", *_HOMES]  # noqa: PLE0604


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bbrt' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
