"""Changes of element type."""

from __future__ import annotations

from typing import Any

from bbrt.compiler.checks import require
from bbrt.compiler.ir import Value
from bbrt.compiler.primitives.elementwise import cast
from bbrt.compiler.registry import operator
from bbrt.program import ELEMENT_NAMES


@operator
def Cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    require(to in range(1, len(ELEMENT_NAMES)), "{0} is not an element type", to)
    return cast(x, to)


@operator
def CastLike(x: Value, like: Value, **attributes: Any) -> Value:
    return Cast(x, to=like.element, **attributes)
