"""Every ONNX operator, as in `bbrt.op.Conv(x, w, strides=[2, 2])`. `outputs=` asks for optional results."""

from typing import Any

from bbrt.tracing.operators import function_for, schemas


def __getattr__(name: str) -> Any:
    if name not in schemas():
        raise AttributeError(f"ONNX has no operator {name!r}")
    return globals().setdefault(name, function_for(name))


def __dir__() -> list[str]:
    return list(schemas())
