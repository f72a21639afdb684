"""If and Loop."""

from __future__ import annotations

from bbrt.compiler.ir import Value
from bbrt.compiler.primitives.control import Body, branch, loop
from bbrt.compiler.registry import operator


@operator
def If(condition: Value, *, then_branch: Body, else_branch: Body) -> list[Value]:
    return branch(condition, then_branch, else_branch)


@operator
def Loop(limit: Value | None = None, condition: Value | None = None, *initial: Value, body: Body) -> list[Value]:
    return loop(limit, condition, initial, body)
