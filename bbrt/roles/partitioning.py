"""Compiles each trigger of a traced program to an ordinary model, and packs those of each role as a part."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from bbrt.compiler.frontend.editing import whole_model
from bbrt.compiler.frontend.reading import Source
from bbrt.compiler.frontend.slots import is_for_host, open_slots
from bbrt.errors import ModelError
from bbrt.loading import compile
from bbrt.program import Port, describe_tensor
from bbrt.roles.graphs import needed, piece, reads
from bbrt.roles.messages import DIGEST_BYTES, MAX_CHANNELS
from bbrt.roles.operators import attributes_of, kind_of
from bbrt.roles.part import Part, unbound
from bbrt.roles.placing import Cause, Placement, with_roles_in_view
from bbrt.roles.plan import INVOCATION, Channel, Plan, Trigger


class States:
    """The state of one role, as a flat list of tensors."""

    def __init__(self, model: onnx.ModelProto, declarations: Sequence[onnx.NodeProto]) -> None:
        self.initial: list[np.ndarray] = []
        self.templates: dict[str, tuple[Any, int]] = {}
        self.tensors: dict[str, range] = {}  # by the value that stands for the state
        stored = {each.name: each for each in model.graph.initializer}
        stored |= {each.output[0]: each.attribute[0].t for each in model.graph.node if each.op_type == "Constant"}
        for node in declarations:
            attributes, first = attributes_of(node), len(self.initial)
            if attributes["name"] in self.templates:
                raise ModelError(f"two states of one role are named {attributes['name']!r}")
            self.initial += [Source(model).array(stored[name]) for name in node.input]
            self.templates[attributes["name"]] = json.loads(attributes["template"]), first
            self.tensors[node.output[0]] = range(first, len(self.initial))


class Body:
    """The nodes of one trigger in plain ONNX, with state as further inputs and its effects as results."""

    def __init__(self, model: onnx.ModelProto, placement: Placement, cause: Cause, states: States) -> None:
        self.states, self.inputs = states, list(cause.inputs)
        self.nodes: list[onnx.NodeProto] = []
        self.reads: list[int] = []
        self.results: dict[str, int] = {}
        self._sources: dict[str, str] = {}  # what each value that GetState gave is a copy of
        self._written: dict[int, str] = {}
        nodes, sends = model.graph.node, []
        roots = [*(name for position in cause.sinks for name in reads(nodes[position])), *cause.outputs]
        for position in sorted(needed(nodes, placement.made_by, roots).union(cause.sinks)):
            node = nodes[position]
            match kind_of(node):
                case "GetState":
                    self._get(node)
                case "SetState":
                    self._set(node, position)
                case "Send":
                    sends.append((placement.channel_at[position], node.input[0], node.input[1 : len(node.output) + 1]))
                case _:
                    self.nodes.append(node)
        self.writes = [(tensor, self._result(name)) for tensor, name in self._written.items()]
        self.outputs = [(name, self._result(name)) for name in cause.outputs]
        self.sends = [
            (channel, self._value(condition) if condition else None, [*map(self._value, names)])
            for channel, condition, names in sends
        ]

    def _current(self, tensor: int) -> str:
        name, array = f"state[{tensor}]", self.states.initial[tensor]
        if tensor not in self._written and tensor not in self.reads:
            self.reads.append(tensor)
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            self.inputs.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
        return self._written.get(tensor, name)

    def _get(self, node: onnx.NodeProto) -> None:
        for tensor, name in zip(self.states.tensors[node.input[0]], node.output, strict=True):
            self._sources[name] = self._current(tensor)
            self.nodes.append(onnx.helper.make_node("Identity", [self._sources[name]], [name]))

    def _set(self, node: onnx.NodeProto, position: int) -> None:
        condition, state, *values = node.input
        for tensor, name in zip(self.states.tensors[state], values):
            if condition:
                operands, name = [condition, name, self._current(tensor)], f"state[{tensor}] after {position}"
                self.nodes.append(onnx.helper.make_node("Where", operands, [name]))
            self._written[tensor] = name

    def _result(self, name: str) -> int:
        return len(self.inputs) + self.results.setdefault(name, len(self.results))

    def _value(self, name: str) -> int:
        """An input that is sent as it is does not pass through the model, which would copy it."""
        name, inputs = self._sources.get(name, name), [port.name for port in self.inputs]
        return inputs.index(name) if name in inputs else self._result(name)

    @property
    def computes(self) -> bool:
        return bool(self.results) or any(node.op_type != "Identity" for node in self.nodes)


def _check_sent(channel: Channel, ports: Sequence[Port]) -> None:
    for (element, shape), port in zip(channel.types, ports):
        known = [(wanted, size) for wanted, size in zip(shape, port.shape) if wanted and isinstance(size, int)]
        if (element, len(shape)) != (port.element, len(port.shape)) or any(a != b for a, b in known):
            raise ModelError(
                f"role {channel.receiver!r} expects {describe_tensor(element, shape)} in the message {channel.name!r}, "
                f"but role {channel.sender!r} sends {describe_tensor(port.element, port.shape)}"
            )


def _part(
    model: onnx.ModelProto, placement: Placement, plan: Plan, bind: Mapping[str, Any], options: dict[str, Any]
) -> Part:
    states = States(model, placement.states.get(plan.role, ()))
    triggers: dict[int, Trigger] = {}
    blocks: list[np.ndarray] = []
    for cause in (each for each in placement.causes if each.role == plan.role):
        body, slots, block = Body(model, placement, cause, states), [], None
        if body.computes or cause.kind == INVOCATION:  # whose model checks the caller's arrays
            proto = piece(model, body.nodes, body.inputs, [onnx.ValueInfoProto(name=name) for name in body.results])
            fillings = {name: bind.get(name, unbound) for name, _ in open_slots(proto)}
            compiled = compile(proto, bind=fillings, **options)
            ports = [*compiled.inputs, *compiled.outputs]
            for channel, _, values in body.sends:
                _check_sent(placement.channels[channel], [ports[value] for value in values])
            slots, block = [name for name in fillings if name not in bind], len(blocks)
            blocks.append(compiled._contents())
        start = cause.kind, cause.label, cause.channel, cause.picks, cause.period, cause.quorum
        triggers[cause.number] = Trigger(*start, body.reads, body.writes, body.sends, body.outputs, slots, block)
    channels = {
        number: each for number, each in enumerate(placement.channels) if plan.role in (each.sender, each.receiver)
    }
    plan = plan._replace(channels=channels, triggers=triggers, states=states.templates, initial=states.initial)
    return Part.packed(plan, blocks)


def partition(source: Any, *, bind: Mapping[str, Any] | None = None, **options: Any) -> dict[str, Part]:
    """Cuts a traced program at each `send`, and compiles a part for each role.

    `bind` fills slots with modules or ONNX models for every node; the others are left to each `Node`. `options` are
    those of `bbrt.compile` that shape a program: `precision`, `seed` and `optimize`.
    """
    model, bind = with_roles_in_view(whole_model(source, inline=False)), bind or {}
    slots = sorted({name for name, _ in open_slots(model)})
    for name, filling in bind.items():
        if name not in slots:
            raise ModelError(f"bind names {name!r}, but the program's slots are {slots}")
        if is_for_host(filling):
            raise ModelError(f"a part cannot hold a Python function; fill the slot {name!r} in each Node's bind=")
    if unknown := options.keys() - {"precision", "seed", "optimize"}:
        raise ModelError(f"partition takes bind, precision, seed and optimize; found {sorted(unknown)}")
    try:
        placement = Placement(model.graph)
    except (LookupError, TypeError, ValueError) as error:
        raise ModelError(f"a node of the domain bbrt is damaged: {error!r}") from error
    roles = list(dict.fromkeys([*(cause.role for cause in placement.causes), *placement.states]))
    if not roles:
        raise ModelError("the program has no roles; trace a function that uses `with bbrt.Role(name):`")
    if len(placement.channels) > MAX_CHANNELS:
        raise ModelError(f"the program has over {MAX_CHANNELS:,} messages")
    digest = hashlib.sha256()
    for each in (model.graph, *model.functions):
        digest.update(each.SerializeToString(deterministic=True))
    plans = [Plan(role, roles, digest.digest()[:DIGEST_BYTES], {}, {}, {}, []) for role in roles]
    return {plan.role: _part(model, placement, plan, bind, options) for plan in plans}
