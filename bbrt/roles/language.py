"""What a traced function says about roles, messages, timers and state. Each is a node of the domain `bbrt`.

Send and SetState take a condition (or nothing), their values, and then whatever they come `after`.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from bbrt.compiler.ir.dims import Symbol
from bbrt.compiler.ir.elements import INT64
from bbrt.compiler.ir.graph import Type
from bbrt.program import BFLOAT16
from bbrt.roles.clock import nanoseconds
from bbrt.roles.operators import ROLE
from bbrt.runtime.options import whole_number
from bbrt.tracing.bundles import leaves, leaves_like, rebuild
from bbrt.tracing.control import next_carried, truth
from bbrt.tracing.errors import TraceError
from bbrt.tracing.recording import current, record_node, tagged, tags, traced
from bbrt.tracing.slots import template_of
from bbrt.tracing.specs import Spec
from bbrt.tracing.values import Traced

_entered: ContextVar[tuple[Any, ...]] = ContextVar("entered", default=())


def _name(what: str, name: Any) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise TraceError(f"the name of a {what} is a printable string, not {name!r}")
    return name


def _require_role(what: str) -> None:
    current()
    if ROLE not in tags():
        raise TraceError(f"{what} belongs inside `with role:`")


def _numbers(what: str, bundle: Any) -> list[Traced]:
    values = [traced(leaf) for leaf in leaves(bundle)]
    for each in values:
        if each.dtype.hasobject or each.value.element >= BFLOAT16:
            raise TraceError(f"{what} holds tensors of NumPy's own numbers and bools; found {each!r}")
    return values


def _operands(when: Any, values: Sequence[Traced], after: Any) -> list[Any]:
    return [None if when is None else truth(when), *values, *leaves(after)]


class Role:
    """A kind of machine. What is traced inside `with role:` runs on each of its nodes."""

    def __init__(self, name: str) -> None:
        self.name = _name("role", name)

    def __repr__(self) -> str:
        return f"Role({self.name!r})"

    def __enter__(self) -> Role:
        tagging = tagged({ROLE: self.name})
        tagging.__enter__()
        _entered.set((*_entered.get(), tagging))
        return self

    def __exit__(self, *exception: object) -> None:
        *outer, tagging = _entered.get()
        _entered.set(tuple(outer))
        tagging.__exit__(None, None, None)


def send(name: str, value: Any, to: Role, *, when: Any = None, after: Any = None) -> Any:
    """Sends a bundle as one message, if `when` holds, and gives it as the receiver sees it.

    It goes to the peer that asked, if one of the role `to` did, and otherwise to all of them. `after` is a value whose
    trigger sends it, for a bundle that has none of its own.
    """
    _require_role("send")
    if not isinstance(to, Role):
        raise TraceError(f"a message is sent to a bbrt.Role, not {to!r}")
    values = _numbers("a message", value)
    if not values:
        raise TraceError(f"the message {name!r} is empty; send at least one value")
    labels: dict[Any, str] = {}

    def declared(size: Any) -> int | str:
        return size if isinstance(size, int) else labels.setdefault(size, f"size{len(labels)}")

    types = [Spec(each.value.element, tuple(map(declared, each.value.shape))).proto for each in values]
    attributes = {"name": _name("message", name), "to": to.name, "types": types}
    results = [each.value.type for each in values]
    return rebuild(value, record_node("Send", _operands(when, values, after), results, attributes, effect=True))


def interval(seconds: float | None = None) -> Traced:
    """A timer, of one second by default. Its value is the number of earlier ticks, as an int64."""
    _require_role("interval")
    period = {} if seconds is None else {"nanoseconds": nanoseconds("an interval's period", seconds, 1, TraceError)}
    return record_node("Interval", [], [Type(INT64, ())], period)[0]


def collect(message: Any, n: int | None = None, timeout: float | None = None) -> Any:
    """Stacks what `send` gave along a new first axis, one row for each sender in the order of the node's peers.

    It fires with `n` rows, by default one from every peer, or after `timeout` seconds with those that it has.
    """
    _require_role("collect")
    values = [traced(leaf) for leaf in leaves(message)]
    attributes = {
        "count": 0 if n is None else whole_number("collect's n", n, 1),
        "timeout": 0 if timeout is None else nanoseconds("collect's timeout", timeout, 1, TraceError),
    }
    rows = Symbol("senders", low=1).size
    types = [Type(each.value.element, (rows, *each.value.shape)) for each in values]
    return rebuild(message, record_node("Collect", values, types, attributes))


class State:
    """A bundle of fixed types and shapes that each node of a role keeps between triggers."""

    def __init__(self, name: str, initial: Any) -> None:
        _require_role("State")
        self.name, self._like, self._initial = _name("state", name), initial, _numbers("a state", initial)
        if not self._initial or any(each.scope is not None for each in self._initial):
            raise TraceError(f"the state {name!r} must start as arrays or numbers; found {initial!r}")
        attributes = {"name": name, "template": template_of(initial)}
        (self._handle,) = record_node("State", self._initial, [Type(INT64, ())], attributes, effect=True)

    def get(self, after: Any = None) -> Any:
        """Its value, read in the trigger of `after`, or else in each trigger that uses the result."""
        types = [each.value.type for each in self._initial]
        return rebuild(self._like, record_node("GetState", [self._handle, *leaves(after)], types))

    def set(self, value: Any, *, when: Any = None, after: Any = None) -> None:
        """Replaces it, if `when` holds and the whole trigger succeeds."""
        values = [
            next_carried(traced(np.asarray(old.value.constant)), traced(new), f"the state {self.name!r}")
            for old, new in zip(self._initial, leaves_like(self._like, value))
        ]
        record_node("SetState", _operands(when, [self._handle, *values], after), [], effect=True)
