"""Reverse-mode differentiation: builds a graph forwards, and then its gradients from the last node to the first.

The backward pass of a branch or an iteration computes that body again, so a loop stores only what it carries.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

from bbrt.compiler.ir import dims
from bbrt.compiler.ir.building import builder
from bbrt.compiler.ir.constants import scalar_of
from bbrt.compiler.ir.elements import FLOATS, OBJECT
from bbrt.compiler.ir.graph import Graph, Node, Type, Value
from bbrt.compiler.primitives.contents import tensor_of
from bbrt.compiler.primitives.control import branch, copied, inline, loop, looped, replay, with_inputs
from bbrt.compiler.primitives.indexing import gather, gathered
from bbrt.compiler.primitives.sizes import fresh_symbol, size_of
from bbrt.compiler.primitives.views import move_axis, reshape
from bbrt.compiler.transforms import captured, closed, dependents, described, loop_dependents, nodes_within, recorded
from bbrt.compiler.transforms.definitions import DEFINITIONS
from bbrt.compiler.transforms.derivatives import RULES, sum_to, ungather, zeros_like
from bbrt.errors import ModelError

Gradients = Sequence[Value | None]


def _is_smooth(value: Value) -> bool:
    """An object may hold floats, and a gradient through it must be an error rather than zero."""
    return value.element in FLOATS or value.element == OBJECT


def _no_derivative(node: Node, reason: str = "") -> ModelError:
    return ModelError(f"there is no derivative of {described(node)}{reason}")


class Tape:
    """Builds a closed graph on `operands`, for gradients with respect to its `sources`, which may be inner values."""

    def __init__(self, graph: Graph, operands: Sequence[Value], sources: Sequence[Value]) -> None:
        self.graph, self.sources = graph, sources
        self.active = dependents(graph, sources, _is_smooth)
        self.values = dict(zip(graph.inputs, operands, strict=True))
        self.histories: dict[Node, list[Value]] = {}  # for a loop, what it carried into each iteration
        own = builder().sources
        for node in graph.nodes:
            builder().sources = node.sources
            if node.op is looped and not self.active.isdisjoint(node.outputs):
                self.values.update(zip(node.outputs, self._loop_with_history(node)))
            else:
                self.values.update(zip(node.outputs, replay(node, self.values)))
        builder().sources = own
        self.outputs = [self.value(output) for output in graph.outputs]

    def value(self, recorded: Value) -> Value:
        return self.values.get(recorded, recorded)

    def pull_back(self, gradients: Gradients) -> list[Value]:
        """The gradient of each source, given those of the first outputs."""
        totals: dict[Value, Value] = {}

        def add(target: Value, gradient: Value | None) -> None:
            if gradient is not None and target in self.active:
                gradient = sum_to(gradient, self.value(target).shape)
                totals[target] = totals[target] + gradient if target in totals else gradient

        for output, gradient in zip(self.graph.outputs, gradients):
            add(output, gradient)
        own, sources = builder().sources, set(self.sources)
        for node in reversed(self.graph.nodes):
            given = [None if output in sources else totals.get(output) for output in node.outputs]
            if any(given):
                builder().sources = tuple(f"the gradient of {source}" for source in node.sources)
                for target, gradient in self._through(node, given):
                    add(target, gradient)
        builder().sources = own
        return [totals.get(source) or zeros_like(self.value(source)) for source in self.sources]

    def _through(self, node: Node, given: Gradients) -> list[tuple[Value, Value | None]]:
        if node.bodies:
            if varying := next((each for each in nodes_within(node) if not each.attributes.get("pure", True)), None):
                raise _no_derivative(varying, ", which cannot be repeated for the gradient of a branch or loop")
            return self._through_loop(node, given) if node.op is looped else self._through_branch(node, given)
        inputs = [self.value(value) for value in node.inputs]
        wanted = [index for index, value in enumerate(node.inputs) if value in self.active]
        if node.op in DEFINITIONS:
            graph, operands = recorded(functools.partial(DEFINITIONS[node.op], **node.attributes), inputs)
            tape = Tape(graph, operands, [graph.inputs[index] for index in wanted])
            found = tape.pull_back([given[0] and reshape(given[0], tape.outputs[0].shape)])
        elif node.op in RULES:
            y = self.value(node.output)
            found = [RULES[node.op](index, given[0], y, *inputs, **node.attributes) for index in wanted]
        else:
            raise _no_derivative(self._culprit(node))
        if any(gradient is NotImplemented for gradient in found):
            raise _no_derivative(node)
        return [(node.inputs[index], gradient) for index, gradient in zip(wanted, found)]

    @staticmethod
    def _culprit(node: Node) -> Node:
        """A slot's results of open size are unpacked by a second node."""
        return (node.attributes.get("name") == "slots.unpack" and node.inputs[0].node) or node

    def _through_branch(self, node: Node, given: Gradients) -> list[tuple[Value, Value | None]]:
        targets = [value for value in dict.fromkeys(node.reads) if value in self.active]

        def backwards(arm: Graph) -> list[Value]:
            pairs = [(outer, inner) for outer, inner in arm.captures if outer in self.active]
            tape = Tape(closed(arm), [*map(self.value, captured(arm))], [inner for _, inner in pairs])
            gradients = tape.pull_back([g and reshape(g, output.shape) for g, output in zip(given, tape.outputs)])
            totals = {target: zeros_like(self.value(target)) for target in targets}
            totals.update((outer, gradient) for (outer, _), gradient in zip(pairs, gradients))
            return list(totals.values())

        # Recorded first, since `branch` would turn an arm's error into one at run time.
        arms = [recorded(functools.partial(backwards, node.attributes[name]), []) for name in ("if_true", "if_false")]
        if_true, if_false = (functools.partial(inline, *arm) for arm in arms)
        return list(zip(targets, branch(self.value(node.inputs[0]), if_true, if_false)))

    def _loop_with_history(self, node: Node) -> list[Value]:
        inputs, attributes = with_inputs(node, self.values)
        (limit, condition), carried, body = inputs[:2], len(inputs) - 2, attributes["body"]
        if attributes["varying"] or scalar_of(limit) == dims.LARGEST:
            return replay(node, self.values)
        if node.outputs[carried:]:
            count = node.outputs[carried].shape[0]
        elif scalar_of(condition) == 1 == scalar_of(body.outputs[0]):
            count = dims.maximum(size_of(limit), 0)
        else:
            attributes["trips"] = fresh_symbol()
            count = attributes["trips"].size
        stored = [value for value in body.inputs[2:] if value.element != OBJECT]
        attributes["body"] = copied(Graph(body.inputs, body.nodes, [*body.outputs, *stored], body.captures))
        attributes["types"] += tuple(Type(value.element, (count, *value.shape)) for value in stored)
        results = looped(*inputs, **attributes)
        if len(stored) == carried:
            self.histories[node] = [tensor_of(count), *results[len(node.outputs) :]]
        return results  # type: ignore[no-any-return]

    def _through_loop(self, node: Node, given: Gradients) -> list[tuple[Value, Value | None]]:
        if node not in self.histories:
            raise _no_derivative(node, ": a while_loop needs max_steps, and a Loop a trip count and fixed shapes")
        (count, *history), body = self.histories[node], node.attributes["body"]
        pairs = [*zip(node.inputs[2:], body.inputs[2:]), *body.captures]
        active = loop_dependents(
            body, len(history), {inner for outer, inner in pairs if outer in self.active}, _is_smooth
        )
        moving = [index for index, value in enumerate(body.inputs[2:]) if value in active]
        outer_of = {inner: outer for outer, inner in body.captures if inner in active}
        # What an iteration reads from a whole array, as a scan does, is added to its gradient once, after the loop.
        reads = [each for each in body.nodes if each.op is gathered and each.inputs[0] in outer_of]
        summed = [inner for inner in outer_of if inner in _used(body, set(reads))]
        sources = [*(body.inputs[2 + index] for index in moving), *summed, *(each.output for each in reads)]

        def backwards(counter: Value, going: Value, *state: Value) -> list[Value]:
            step = count - 1 - counter
            operands = [step, going, *(gather(stack, step, axis=0) for stack in history)]
            tape = Tape(closed(body), [*operands, *map(self.value, captured(body))], sources)
            carried = dict(zip(moving, state))
            items = [g and gather(g, step, axis=0) for g in given[len(history) :]]
            found = tape.pull_back([None, *map(carried.get, range(len(history))), *items])
            sums = [total + more for total, more in zip(state[len(moving) :], found[len(moving) :])]
            places = [tape.value(each.inputs[1]) for each in reads]
            return [going, *found[: len(moving)], *sums, *found[len(state) :], *places]

        initial = [given[index] or zeros_like(self.value(node.outputs[index])) for index in moving]
        results = loop(count, None, [*initial, *(zeros_like(self.value(outer_of[each])) for each in summed)], backwards)
        targets = [*(node.inputs[2 + index] for index in moving), *(outer_of[inner] for inner in summed)]
        found: list[tuple[Value, Value | None]] = list(zip(targets, results))
        for read, items, places in zip(reads, results[len(targets) :], results[len(targets) + len(reads) :]):
            whole, axis = outer_of[read.inputs[0]], read.attributes["axis"]
            found.append((whole, ungather(move_axis(items, 0, axis), self.value(whole), places, axis)))
        return found


def _used(graph: Graph, excepted: Collection[Node]) -> set[Any]:
    return {*graph.outputs, *(value for node in graph.nodes if node not in excepted for value in node.reads)}
