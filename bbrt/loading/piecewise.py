"""Runs a model piece by piece, compiling each when a run first shows the ranks and sizes that it depends on.

This is the way out for what the compiler could not prove: a model comes here when a run fails a guard, or when its
program is only an outline. compiler/pieces.py says what a piece is.
"""

from __future__ import annotations

import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bbrt.compiler.ir.elements import element_of
from bbrt.compiler.ir.graph import Graph, Node, Value
from bbrt.compiler.ir.options import Options
from bbrt.compiler.pieces import Data, Datum, Piece, Pieces
from bbrt.compiler.saving.saved_graph import recover
from bbrt.errors import GuardFailed, InputError, InternalError, RunError, Timeout
from bbrt.loading.interpreted import INTERPRETED, Body
from bbrt.program import OBJECT, Port, Program
from bbrt.runtime import arguments
from bbrt.runtime.containers import release
from bbrt.runtime.executor import Deadline, Executor, Growing
from bbrt.runtime.file import File, bytes_of

MAX_VERSIONS = 64  # of the piece at one position. The least recently used goes, as a kernel of open size needs.
MAX_SHAPES = 1024  # of inputs that are remembered to fail a guard; others try the whole program first


class Version(NamedTuple):
    piece: Piece
    signature: list[Any]
    executor: Executor


class Run(NamedTuple):
    deadline: Deadline | None
    log: list[tuple[Executor, list[Any]]] | None  # for a profile: each piece that ran, with its inputs


def _signature(piece: Piece, data: Data) -> list[Any]:
    types = [data[value].container or (data[value].content.dtype, data[value].content.ndim) for value in piece.inputs]
    return types + [data[value].content.tolist() for value in piece.fixed]


def _shapes(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([getattr(value, "shape", None) for value in values])


class SharedConstants:
    """Lets the programs of one model keep a single copy of each constant that they have in common."""

    def __init__(self, constants: Iterable[np.ndarray]) -> None:
        self._known: weakref.WeakValueDictionary[tuple[int, int], np.ndarray] = weakref.WeakValueDictionary()
        self._known.update({self._key(constant): constant for constant in constants})

    @staticmethod
    def _key(constant: np.ndarray) -> tuple[int, int]:
        return constant.nbytes, zlib.crc32(bytes_of(constant).data)

    def shared(self, program: Program) -> Program:
        constants = []
        for constant in program.constants:
            known = self._known.setdefault(self._key(constant), constant)
            constants.append(known if np.array_equal(bytes_of(known), bytes_of(constant)) else constant)
        return program._replace(constants=constants)


class RunsOfCall(threading.local, Iterator[int]):
    """Numbers the runs of pieces within one call. With `seed=` those must differ, and calls must not."""

    count = 0

    def __next__(self) -> int:
        self.count += 1
        return self.count - 1


class Piecewise:
    def __init__(
        self,
        program: Program,
        saved: File,
        options: Options,
        threads: int,
        max_memory: int | None,
        slots: Mapping[str, Any],
        runs: Iterator[int],
    ) -> None:
        self._program, self._settings, self._slots = program, (threads, max_memory), slots
        self._pieces = Pieces(recover(saved), options, INTERPRETED)
        named = {value.name: value for value in self._pieces.main.inputs}
        self._inputs = [named[port.name] for port in program.inputs]
        self._versions: dict[tuple[Graph, int], list[Version]] = {}  # replaced whole, so that callers need no lock
        self._constants = SharedConstants(program.constants)
        self._failing_shapes: set[tuple[Any, ...]] = set()
        self._takes_all = program.is_outline
        self._runs_of_call = RunsOfCall()
        self._runs = runs if options.seed is None else self._runs_of_call

    @property
    def executors(self) -> list[Executor]:
        return [version.executor for versions in list(self._versions.values()) for version in versions]

    def takes(self, values: list[Any]) -> bool:
        """Whether a call with these inputs should skip the whole program."""
        return self._takes_all or _shapes(values) in self._failing_shapes

    def take_from_now_on(self, values: list[Any], failed: GuardFailed) -> None:
        if failed.is_late:  # no call should run half of the model twice
            self._takes_all = True
        elif len(self._failing_shapes) < MAX_SHAPES:
            self._failing_shapes.add(_shapes(values))

    def execute(
        self, values: list[Any], out: dict[str, Any] | None, deadline: Deadline | None, log: Any = None
    ) -> list[Any]:
        ports, main = self._program.inputs, self._pieces.main
        self._runs_of_call.count = 0
        data = {value: self._admit(port, given) for value, port, given in zip(self._inputs, ports, values)}
        borrowed = [datum.content for datum in data.values()]
        results: list[Any] = []
        for datum in self._run_graph(main, data, Run(deadline, log)):
            array = datum.content
            is_fresh = datum.container is None and array.flags.owndata and all(array is not each for each in borrowed)
            results.append(array if is_fresh else release(array))
            borrowed.append(array)
        for index, port in enumerate(self._program.outputs):
            if out and port.name in out:
                results[index] = _written(port, results[index], out[port.name])
        return results

    def measure(self, values: list[Any], repeats: int) -> tuple[Program, list[list[list[float]]]]:
        """The pieces that a call runs, as one listing, and what `Executor.measure` gives for each repeat."""
        log: list[tuple[Executor, list[Any]]] = []
        self.execute(values, None, None, log)
        totals: dict[Executor, np.ndarray] = {}
        for executor, inputs in log:
            runs = np.array([executor.measure(inputs) for _ in range(repeats)])
            totals[executor] = totals[executor] + runs if executor in totals else runs
        listing = [line for executor in totals for line in executor.program.listing]
        sources = [source for executor in totals for source in executor.program.sources]
        return self._program._replace(listing=listing, sources=sources), np.hstack(list(totals.values())).tolist()

    def _admit(self, port: Port, value: Any) -> Datum:
        if port.element == OBJECT:
            return Datum(arguments.as_object(port, value), port.container)
        array = arguments.as_tensor(port, value.view() if type(value) is Growing else value)
        return Datum(arguments.with_rank_of(port, array))

    def _run_graph(self, graph: Graph, data: dict[Value, Datum], run: Run) -> list[Datum]:
        position = 0
        while True:
            if run.deadline is not None and run.deadline.has_passed:
                raise Timeout(f"the run {'was cancelled' if run.deadline.is_cancelled else 'passed its time limit'}")
            piece = self._run_piece(graph, position, data, run)
            if piece.stop == len(graph.nodes):
                return [data[value] for value in graph.outputs]
            used, position = piece.inputs, piece.stop + (piece.stop == position)
            if position > piece.stop:
                node = graph.nodes[piece.stop]
                data.update(zip(node.outputs, self._run_node(node, data, run)))
                used = node.reads
            for value in used:
                if not self._pieces.is_needed(value, position):
                    data.pop(value, None)

    def _versions_for(self, graph: Graph, position: int, data: Data) -> Iterator[Version]:
        """Those that may suit the data, and last a new one that does."""
        for version in self._versions.get((graph, position), ()):
            if version.signature == _signature(version.piece, data):
                yield version
        piece = self._pieces.compile(graph, position, data)
        piece = piece._replace(program=self._constants.shared(piece.program))
        executor = Executor(piece.program, *self._settings)
        if executor.hosting:
            executor.hosting.fill_slots(self._slots)
            executor.hosting.lends_objects = True
            executor.hosting.runs = self._runs
        yield Version(piece, _signature(piece, data), executor)

    def _run_piece(self, graph: Graph, position: int, data: dict[Value, Datum], run: Run) -> Piece:
        for version in self._versions_for(graph, position, data):
            piece, kept = version.piece, self._versions.get((graph, position), [])
            values = [data[value].content for value in piece.inputs]
            try:
                results = version.executor.run_in_order(values, run.deadline)
            except GuardFailed:
                continue
            except InputError as error:
                if graph is self._pieces.main and position == 0:
                    raise
                raise RunError(str(error)) from None
            if not kept or kept[0] is not version:
                others = [other for other in kept if other is not version]
                self._versions[graph, position] = [version, *others[: MAX_VERSIONS - 1]]
            for value, port, result in zip(piece.outputs, piece.program.outputs, results):
                data[value] = Datum.of(result, port.container)
            if run.log is not None:
                run.log.append((version.executor, values))
            return piece
        raise InternalError("a piece failed a guard on the data that it was compiled for")

    def _run_node(self, node: Node, data: Data, run: Run) -> list[Datum]:
        inputs = [value and data[value] for value in node.inputs]
        attributes = {
            name: self._body(attribute, data, run) if isinstance(attribute, Graph) else attribute
            for name, attribute in node.attributes.items()
        }
        try:
            return INTERPRETED[node.op.name](*inputs, **attributes)
        except (RunError, ValueError) as error:  # NumPy's, for items that do not stack
            raise RunError(f"{node.sources[0]}: {error}") from None

    def _body(self, body: Graph, outer_data: Data, run: Run) -> Body:
        captured = {inner: outer_data[outer] for outer, inner in body.captures if not self._pieces.is_static(outer)}
        return Body(body, lambda *inputs: self._run_graph(body, captured | dict(zip(body.inputs, inputs)), run))


def _written(port: Port, result: Any, target: Any) -> np.ndarray:
    if isinstance(result, np.ndarray):
        port = port._replace(element=element_of(result.dtype))
    arguments.check_out(port, target, list(result.shape) if isinstance(result, np.ndarray) else [])[...] = result
    return target  # type: ignore[no-any-return]
