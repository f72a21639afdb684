"""Finds the role and the trigger of each node of a traced program, and refuses what mixes them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx
import onnx.inliner

from bbrt.compiler.frontend.messages import nodes_in
from bbrt.compiler.frontend.ports import declared_sizes
from bbrt.errors import ModelError
from bbrt.roles.graphs import called, producers, reads
from bbrt.roles.operators import DOMAIN, attributes_of, kind_of, role_of
from bbrt.roles.plan import COLLECT, INVOCATION, MESSAGE, TIMER, Channel


@dataclass(eq=False)
class Cause:
    """A trigger, before it is compiled."""

    number: int
    role: str
    kind: str
    label: str
    inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    askers: dict[str, Cause] = field(default_factory=dict)  # by role, the trigger that a send to it would answer
    channel: int = 0
    picks: list[int] = field(default_factory=list)
    period: int = 0
    quorum: int = 0
    sinks: list[int] = field(default_factory=list)  # the positions of the nodes that it runs for their effects
    outputs: list[str] = field(default_factory=list)


class Place(NamedTuple):
    """Where a value is. Without a role or a cause, it is computed again in each one that uses it."""

    what: str
    role: str | None
    cause: Cause | None = None


def with_roles_in_view(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inlines the modules that send, keep state or change roles. The others stay whole, for errors and profiles."""

    def hides_roles(node: onnx.NodeProto) -> bool:
        bodies = [*(each.g.node for each in node.attribute), *(each.node for each in called(model, [node]))]
        inner = (each for body in bodies for each in nodes_in(body))
        return any(kind_of(each) or role_of(each) not in (None, role_of(node)) for each in inner)

    while calls := {(node.domain, node.op_type) for node in model.graph.node if hides_roles(node)}:
        if others := calls - {(each.domain, each.name) for each in model.functions}:
            raise ModelError(
                f"roles, send, interval, collect and State cannot be used inside {min(others)[1]}; "
                "return the value from there, and use when= for a condition"
            )
        model = onnx.inliner.inline_selected_functions(model, sorted(calls))
    return model


class Placement:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.causes: list[Cause] = []
        self.channels: list[Channel] = []
        self.channel_at: dict[int, int] = {}  # by the position of its Send
        self.states: dict[str, list[onnx.NodeProto]] = {}  # by role
        self.made_by = producers(graph.node)  # but for what arrives from outside a trigger
        self._places: dict[str, Place] = {}
        self._invocations: dict[str, Cause] = {}
        self._place_inputs(graph)
        used = {*(name for node in graph.node for name in reads(node)), *(port.name for port in graph.output)}
        for position, node in enumerate(graph.node):
            self._place_node(position, node, is_used=not used.isdisjoint(node.output))
        for port in graph.output:
            self._cause_of(self._places.get(port.name), f"the output {port.name!r}").outputs.append(port.name)

    def _new_cause(self, role: str, kind: str, label: str, **fields: Any) -> Cause:
        self.causes.append(Cause(len(self.causes), role, kind, label, **fields))
        return self.causes[-1]

    def _cause_of(self, place: Place | None, what: str) -> Cause:
        """What has no other trigger runs when its node is invoked."""
        if place is None or place.role is None:
            raise ModelError(f"{what} belongs to no role; use it inside `with role:`")
        if place.cause is None and place.role not in self._invocations:
            self._invocations[place.role] = self._new_cause(place.role, INVOCATION, "the invocation")
        return place.cause or self._invocations[place.role]

    def _arrive(self, cause: Cause, name: str, type: onnx.TypeProto, what: str = "") -> None:
        cause.inputs.append(onnx.helper.make_value_info(name, type))
        self._places[name] = Place(what or cause.label, cause.role, cause)
        self.made_by.pop(name, None)

    def _place_inputs(self, graph: onnx.GraphProto) -> None:
        """An input belongs to the first role that uses it."""
        first_user: dict[str, str] = {}
        for node in reversed(graph.node):
            if role := role_of(node) or next((first_user[name] for name in node.output if name in first_user), None):
                first_user.update(dict.fromkeys(reads(node), role))
        for port in graph.input:
            what = f"the input {port.name!r}"
            self._arrive(self._cause_of(Place(what, first_user.get(port.name)), what), port.name, port.type, what)

    def _joined(self, node: onnx.NodeProto) -> Place:
        """The one role and trigger of a node and all that it reads."""
        what = f"the node {node.name!r}"
        if node.domain == DOMAIN and (name := next((a.s for a in node.attribute if a.name in ("name", "slot")), b"")):
            what = f"the {node.op_type.lower()} {name.decode()!r}"
        role, cause = role_of(node), None
        for place in (self._places[name] for name in reads(node) if name in self._places):
            role, cause = role or place.role, cause or place.cause
            if place.role not in (None, role):
                raise ModelError(
                    f"{what} in role {role!r} uses {place.what}, which is in role {place.role!r}; "
                    "pass it with bbrt.send, and use what that returns"
                )
            if cause and place.cause and place.cause is not cause:
                raise ModelError(
                    f"{what} in role {role!r} mixes values of two triggers, {cause.label} and {place.cause.label}; "
                    "keep one of them in a bbrt.State"
                )
        return Place(what, role, cause)

    def _place_node(self, position: int, node: onnx.NodeProto, is_used: bool) -> None:
        place, kind = self._joined(node), kind_of(node)
        self._places.update(dict.fromkeys(node.output, place))
        if kind in (None, "GetState", "SetState"):
            if not is_used:
                self._cause_of(place, place.what).sinks.append(position)
        elif place.role is None:
            raise ModelError(f"{place.what} belongs to no role")
        elif kind == "State":
            self.states.setdefault(place.role, []).append(node)
            del self.made_by[node.output[0]]
        elif kind == "Interval":
            self._start_timer(place.role, node)
        elif kind == "Collect":
            self._gather(place.cause, node)
        else:
            self._cut(self._cause_of(place, place.what), position, node)

    def _start_timer(self, role: str, node: onnx.NodeProto) -> None:
        period = attributes_of(node)["nanoseconds"]
        if period <= 0:
            raise ModelError(f"an interval's period must be positive; found {period} ns in role {role!r}")
        timer = self._new_cause(role, TIMER, f"the timer {node.name!r} of {period / 1e9:g} s", period=period)
        self._arrive(timer, node.output[0], onnx.helper.make_tensor_type_proto(onnx.TensorProto.INT64, ()))

    def _cut(self, source: Cause, position: int, send: onnx.NodeProto) -> None:
        """Ends the sender's trigger at a Send, and makes the Recv that starts one of the receiver's."""
        attributes = attributes_of(send)
        name, receiver, types = attributes["name"], attributes["to"], attributes["types"]
        if any(channel.name == name for channel in self.channels):
            raise ModelError(f"two messages are named {name!r}")
        origin = source.askers.get(receiver)
        askers = (origin.askers if origin else {}) | {source.role: source}
        number = self.channel_at[position] = len(self.channels)
        source.sinks.append(position)
        picks = list(range(len(types)))
        recv = self._new_cause(receiver, MESSAGE, f"the message {name!r}", askers=askers, channel=number, picks=picks)
        tensors = []
        for output, type in zip(send.output, types, strict=True):
            self._arrive(recv, output, type)
            shape = tuple(size if isinstance(size, int) else None for size in declared_sizes(type.tensor_type) or ())
            tensors.append((type.tensor_type.elem_type, shape))
        answered = origin.number if origin else None
        self.channels.append(Channel(name, source.role, receiver, tensors, answered, source.kind == TIMER))

    def _gather(self, recv: Cause | None, node: onnx.NodeProto) -> None:
        names = [port.name for port in recv.inputs] if recv and recv.kind == MESSAGE else []
        if recv is None or not set(node.input) <= set(names):
            raise ModelError(f"collect takes what one send returned, unchanged; {node.name!r} is given something else")
        channel, attributes = self.channels[recv.channel], attributes_of(node)
        gathered = self._new_cause(
            recv.role,
            COLLECT,
            f"the collect of {channel.name!r}",
            askers={role: asker for role, asker in recv.askers.items() if role != channel.sender},
            channel=recv.channel,
            picks=[names.index(name) for name in node.input],
            period=attributes["timeout"],
            quorum=attributes["count"],
        )
        for output, pick in zip(node.output, gathered.picks, strict=True):
            tensor = recv.inputs[pick].type.tensor_type
            shape = ["senders", *(declared_sizes(tensor) or ())]
            self._arrive(gathered, output, onnx.helper.make_tensor_type_proto(tensor.elem_type, shape))
