"""A compiled model."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bbrt.errors import GuardFailed
from bbrt.program import Port, Program
from bbrt.runtime import file
from bbrt.runtime.executor import Deadline, Executor
from bbrt.runtime.options import thread_count, whole_number

if TYPE_CHECKING:
    from bbrt.loading.piecewise import Piecewise
    from bbrt.runtime.profile import Profile
    from bbrt.runtime.stream import Stream


class Model(Executor):
    """Made by `bbrt.load` or `bbrt.compile`. Call it, or use `run`, from any number of threads."""

    report: Any = None  # set by `bbrt.quantize`, which stands above this package

    def __init__(
        self,
        program: Program,
        threads: int | None = None,
        max_memory: int | None = None,
        saved_graph: file.SavedGraph | None = None,
        bind: Mapping[str, Any] | None = None,
    ) -> None:
        max_memory = None if max_memory is None else whole_number("max_memory", max_memory, 1)
        super().__init__(program, thread_count(threads), max_memory)
        if self.hosting:
            self.hosting.fill_slots(bind or {})
        # Any function may fill a slot of a piece that is yet to be compiled.
        self._settings = threads, max_memory, {name: each for name, each in (bind or {}).items() if callable(each)}
        self._saved = program, saved_graph or file.SavedGraph()
        self._fed: frozenset[str] = frozenset()  # the frozen inputs of `_saved` that this program takes
        self._thawed: Model | None = None
        self._number_runs(itertools.count())

    def _number_runs(self, runs: Iterator[int]) -> None:
        """Every program of a model carries on one sequence of random numbers."""
        self._runs = runs
        if self.hosting:
            self.hosting.runs = runs

    def __repr__(self) -> str:
        return f"<bbrt.Model {self.inputs} -> {self.outputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from bbrt.runtime.model import _unpickle

        # As an array, which protocol 5 passes out of band. The default thread count is that of the receiving machine.
        return _unpickle, (self._contents(), *self._settings)

    def with_settings(self, threads: int | None, max_memory: int | None, bind: Mapping[str, Any]) -> "Model":
        """Another model with the same program and weights."""
        return Model(self._saved[0], threads, max_memory, self._saved[1], bind)

    def _taking(self, names: frozenset[str]) -> "Model":
        """The same model, compiled to take these frozen inputs and any that were fed before."""
        model = self._thawed or self
        if not names <= model._fed:
            from bbrt.loading.recompiling import needing_compiler, saved_options

            with needing_compiler("feeding a weight compiles the model again"):
                from bbrt.compiler import Options, compile_program
                from bbrt.compiler.saving.saved_graph import recover
            saved, fed = file.File(self._contents(), "a model whose weights are fed"), model._fed | names
            program = compile_program(recover(saved), Options(**saved_options(saved), fed=fed))
            threads, max_memory, slots = self._settings
            model = Model(program._replace(frozen=()), threads, max_memory, bind=slots)
            model._number_runs(self._runs)
            model._saved, model._fed, self._thawed = self._saved, fed, model
        return model

    def _pieces(self) -> "Piecewise":
        if self.piecewise is None:  # two threads may both get here, but a lock could be left held by a fork
            from bbrt.loading.recompiling import needing_compiler, saved_options

            with needing_compiler("for inputs like these the model is compiled as it runs"):
                from bbrt.compiler import Options
                from bbrt.loading.piecewise import Piecewise
            saved = file.File(self._contents(), "the model")
            options = Options(**saved_options(saved), fed=self._fed)
            self.piecewise = Piecewise(self.program, saved, options, self.threads, *self._settings[1:], self._runs)
        return self.piecewise  # type: ignore[no-any-return]

    def _run_piecewise(
        self, values: list[Any], out: dict[str, Any] | None, deadline: Deadline | None, failed: GuardFailed | None
    ) -> list[Any]:
        results = self._pieces().execute(values, out, deadline)
        if failed:
            self._pieces().take_from_now_on(values, failed)
        return results

    def _executors(self) -> list[Executor]:
        return [self, *(self.piecewise.executors if self.piecewise else ())]

    def trim(self) -> None:
        """Gives scratch memory back. Calls that are under way keep theirs."""
        for executor in self._executors():
            Executor.trim(executor)

    @property
    def scratch_bytes(self) -> int:
        """How much scratch memory the model holds between calls."""
        return sum(executor.arena_bytes for executor in self._executors())

    @property
    def inputs(self) -> list[Port]:
        """The inputs that every call must give."""
        return [port for port in self.program.inputs if port.default < 0]

    @property
    def outputs(self) -> list[Port]:
        return list(self.program.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self.program.metadata)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .bbrt file. An old one stays whole until the new one is, and for whoever has it loaded."""
        file.save(path, file.serialize(*self._saved))

    def _contents(self) -> np.ndarray:
        return file.join(file.serialize(*self._saved))

    async def run_async(
        self,
        feed: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """`run`, on a thread of the event loop's executor. Cancelling stops the run, and waits until it has stopped."""
        import asyncio

        deadline = Deadline(timeout)
        started = []

        def work() -> Any:
            started.append(True)
            return None if deadline.is_cancelled else self.run(feed, outputs, out, deadline)

        running = asyncio.get_running_loop().run_in_executor(None, work)
        running.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio would log it
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            deadline.cancel()
            if started:  # the caller's arrays are in use until it ends
                await asyncio.wait([running])
            raise
        return running.result()  # type: ignore[no-any-return]

    def stream(self, carry: Mapping[str, str], initial: Mapping[str, Any] | None = None) -> "Stream":
        """A run of calls in which each output named in `carry` becomes that input of the next call.

        `initial` gives the carried inputs of the first call. One that it leaves out starts as zeros.
        """
        from bbrt.runtime.stream import Stream

        return Stream(self, carry, initial)

    def explain(self) -> str:
        """The op list: each instruction's kernel and shapes, and the nodes that were fused into it."""
        lines = [f"input  {port!r}" for port in self.inputs] + [f"output {port!r}" for port in self.outputs]
        for executor in self._executors():
            program = executor.program
            if program.is_outline:
                lines.append("it is compiled in pieces, as calls show the ranks and sizes that they depend on")
                continue
            if executor is not self:
                lines.append(f"\na piece that takes {program.inputs}")
            for number, (line, source) in enumerate(zip(program.listing, program.sources)):
                lines.append(f"{number:5} {line}" + (f"  # {source}" if source else ""))
            weights = sum(constant.nbytes for constant in program.constants)
            lines.append(f"weights: {weights:,} bytes; arena: {executor.arena_bytes:,} bytes")
        return "\n".join(lines)

    def profile(self, feed: Mapping[str, Any], repeats: int = 10) -> "Profile":
        """Times each instruction, as the median of `repeats` runs."""
        from bbrt.runtime.profile import Profile

        repeats = whole_number("repeats", repeats, 1)
        self.run(feed)
        values = self.values_of(feed)
        if self.piecewise and self.piecewise.takes(values):
            return Profile(*self.piecewise.measure(values, repeats))
        return Profile(self.program, [self.measure(values) for _ in range(repeats)])
