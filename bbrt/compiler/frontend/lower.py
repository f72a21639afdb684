"""Turns operators into primitives. Building those infers every shape and folds every constant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bbrt.compiler.frontend.function_bodies import function_body
from bbrt.compiler.frontend.half_precision import HalfPrecision
from bbrt.compiler.frontend.passes.expand import expand_node
from bbrt.compiler.frontend.passes.validate import check_arity, check_elements, unsupported
from bbrt.compiler.frontend.registry import operator_of
from bbrt.compiler.frontend.schemas import OPSETS
from bbrt.compiler.frontend.subgraphs import Subgraph
from bbrt.compiler.ir.building import builder
from bbrt.compiler.ir.constants import constant
from bbrt.compiler.ir.graph import UNKNOWN, Graph, Node, Operation, Value
from bbrt.compiler.ir.guards import Undecided
from bbrt.compiler.primitives.control import RanksDiffer, branch, guess_true, only_arm
from bbrt.errors import Error, InternalError, ModelError

# What follows an If whose arms differ in rank is lowered once for each arm, which keeps both paths in one program. Past
# these limits the paths are too many, and the model is compiled in pieces instead.
MAX_REPEATS = 12  # of the average node
MAX_FORK_DEPTH = 16
Rest = tuple[tuple[Graph, int], ...]  # the Ifs whose arms are being lowered with what follows them, outermost first


@contextmanager
def own_faults(activity: str) -> Iterator[None]:
    """Operators and passes refuse a bad model with a `ModelError`, so any other exception is a bug in bbrt."""
    try:
        yield
    except (Error, ImportError, OSError):
        raise
    except MemoryError as error:
        raise ModelError(f"{activity} needs more memory than there is ({error})") from error
    except Exception as error:
        raise InternalError(f"{activity} raised {error!r}") from error


class Lowering:
    """A `tolerant` one passes over what it cannot know, and leaves the values that depend on it untyped.

    One that `guesses_arms` does not fork at an If whose arms differ in rank and whose condition is on sizes. It takes
    the first arm, which is where PyTorch's `squeeze(axis)` squeezes.
    """

    def __init__(self, tolerant: bool = False, guesses_arms: bool = False) -> None:
        self.tolerant, self.guesses_arms = tolerant, guesses_arms
        self.values: dict[Value, Value] = {}
        self.half_precision = HalfPrecision()
        self.main: Graph | None = None
        self.path: tuple[tuple[Node, bool], ...] = ()  # the arm taken at each fork so far
        self.forks: dict[Hashable, dict[bool, ModelError]] = {}  # by path and node: the error of each arm that failed
        self.lowered: Counter[Node] = Counter()

    def value(self, value: Any) -> Any:
        if value is not None and value not in self.values and value.constant is not None:
            self.values[value] = constant(value.constant, value.element)
        return self.values.get(value, value)

    def lower(self, graph: Graph, arguments: Sequence[Value], rest: Rest = ()) -> list[Value]:
        self.main = self.main or graph
        required = [value for value in graph.inputs if value.constant is None]
        parameters = required if len(arguments) == len(required) else graph.inputs
        if len(arguments) != len(parameters):
            raise ModelError(f"its body takes {len(required)} inputs, and is given {len(arguments)}")
        self.values.update(zip(parameters, arguments))
        self.values.update((inner, self.value(outer)) for outer, inner in graph.captures)
        sources = builder().sources
        try:
            return self.lower_from(graph, 0, rest)
        finally:
            builder().sources = sources

    def lower_from(self, graph: Graph, start: int, rest: Rest) -> list[Value]:
        for position in range(start, len(graph.nodes)):
            try:
                self.lower_into(graph.nodes[position])
            except RanksDiffer:
                if builder().compilation.example is not None:
                    raise  # a piece ends here instead
                node = graph.nodes[position]
                if not (self.guesses_arms and guess_true(self.value(node.inputs[0]))):
                    return self.fork(graph, position, rest)
                self.values.update(zip(node.outputs, self.lower(node.attributes["then_branch"], [])))
        outputs = [self.value(value) for value in graph.outputs]
        if not rest:
            return outputs
        outer, position = rest[-1]
        self.values.update(zip(outer.nodes[position].outputs, outputs))
        return self.lower_from(outer, position + 1, rest[:-1])

    def lower_into(self, node: Node) -> None:
        """Lowers a node, records its outputs, and names it in any error."""
        builder().sources = node.sources
        self.lowered[node] += 1
        try:
            self.values.update(zip(node.outputs, self.lower_node(node)))
        except Undecided as error:
            if isinstance(error, RanksDiffer) and node.op.name == "If":
                raise
            if not self.tolerant or builder().depth:
                raise Undecided(f"{node.sources[0]}: {error}") from None
        except ModelError as error:
            raise ModelError(f"{node.sources[0]}: {error}") from error.__cause__
        except Exception as error:
            for name in node.attributes:  # which an operator may have passed on unseen
                if isinstance(error, TypeError) and f"unexpected keyword argument {name!r}" in str(error):
                    raise ModelError(f"{node.sources[0]}: its attribute {name!r} is not supported") from None
            with own_faults(f"{node.sources[0]} on {[self.value(value) for value in node.inputs]}"):
                raise

    def fork(self, graph: Graph, position: int, rest: Rest) -> list[Value]:
        """Lowers what follows an If inside each of its arms, since their results differ in rank."""
        node, path, rest = graph.nodes[position], self.path, (*rest, (graph, position))
        failures = self.forks.setdefault((path, node), {})
        if self.lowered.total() > MAX_REPEATS * len(self.lowered) or builder().depth > MAX_FORK_DEPTH:
            raise RanksDiffer("too many paths through its Ifs give values of different ranks") from None

        def arm_and_rest(taken: bool) -> list[Value]:
            self.path = (*path, (node, taken))
            try:
                return self.lower(node.attributes["then_branch" if taken else "else_branch"], [], rest)
            except RanksDiffer:
                raise
            except ModelError as error:
                failures[taken] = error
                raise
            finally:
                self.path = path

        condition = self.value(node.inputs[0])
        # `branch` lowers a sole survivor twice, which would double the time for each such If in a row.
        if len(failures) == 1:
            ((failed, error),) = failures.items()
            if only_arm(condition, not failed, error):
                return arm_and_rest(not failed)
        return branch(condition, lambda: arm_and_rest(True), lambda: arm_and_rest(False), rest[0][0] is self.main)

    def lower_node(self, node: Node) -> list[Value]:
        if self.tolerant and self.is_unknown(node):
            return [Value() for _ in node.outputs]
        check_arity(node)
        inputs = [self.value(value) for value in node.inputs]
        operator = operator_of(node.op)
        if operator is None:
            return self.lower(function_body(node, inputs), [value for value in inputs if value])
        check_elements(node.op, inputs)
        keywords = {
            name: Subgraph(attribute, self.lower) if isinstance(attribute, Graph) else attribute
            for name, attribute in node.attributes.items()
        }
        for name, given in (("opset", node.op.opset), ("outputs", len(node.outputs))):
            if name in operator.keywords:
                keywords[name] = given
        results = self.half_precision.call(node.op, operator.function, inputs, keywords)
        if any(value.name for value in node.outputs[len(results) :]):
            raise ModelError(f"it has {len(node.outputs)} outputs, but gives {len(results)}")
        return results

    def is_unknown(self, node: Node) -> bool:
        nodes = [node, *(inner for body in node.bodies for graph in body.graphs() for inner in graph.nodes)]
        untyped = any(self.value(value).element == UNKNOWN for value in node.reads)
        return untyped or any(problem for each in nodes for problem in unsupported(each))


def apply_operator(
    name: str, *inputs: Value | None, domain: str = "", opset: int = 0, outputs: int = 1, **attributes: Any
) -> list[Value]:
    """Builds any operator on lowered values, in the newest opset unless one is given."""
    operation = Operation(domain, name, opset or (1 if domain else OPSETS[""]))
    results = [Value(name=f"output{index}") for index in range(outputs)]
    node = Node(operation, list(inputs), results, attributes, builder().sources or (name,))  # type: ignore[arg-type]
    expand_node(node)
    if problem := next(unsupported(node), None):
        raise ModelError(f"not supported: {problem}")
    return Lowering().lower_node(node)[:outputs]
