"""A compiled model."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bbrt.program import Port, Program
from bbrt.runtime import file
from bbrt.runtime.executor import Deadline, Executor
from bbrt.runtime.options import thread_count, whole_number

if TYPE_CHECKING:
    from bbrt.runtime.profile import Profile
    from bbrt.runtime.stream import Stream


class Model(Executor):
    """Made by `bbrt.load` or `bbrt.compile`. Call it, or use `run`, from any number of threads."""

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
        self._settings = threads, max_memory, self.hosting.slots if self.hosting else {}
        self._saved_graph = saved_graph or file.SavedGraph()
        self._thawed: tuple[frozenset[str], Model] | None = None

    def __repr__(self) -> str:
        return f"<bbrt.Model {self.inputs} -> {self.outputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # As an array, which protocol 5 passes out of band. The default thread count is that of the receiving machine.
        return _unpickle, (self._contents(), *self._settings)

    def _taking(self, names: frozenset[str]) -> "Model":
        """The same model, compiled to take these frozen inputs and any that were fed before."""
        from bbrt.loading import thaw

        fed, model = self._thawed or (frozenset(), self)
        if not names <= fed:
            saved = file.File(self._contents(), "a model whose weights are fed")
            threads, max_memory, slots = self._settings
            model = Model(thaw(saved, fed | names), threads, max_memory, bind=slots)
            self._thawed = fed | names, model
        return model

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
        file.save(path, file.serialize(self.program, self._saved_graph))

    def _contents(self) -> np.ndarray:
        return file.join(file.serialize(self.program, self._saved_graph))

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
        program = self.program
        lines = [f"input  {port!r}" for port in self.inputs] + [f"output {port!r}" for port in self.outputs]
        for number, (line, source) in enumerate(zip(program.listing, program.sources)):
            lines.append(f"{number:5} {line}" + (f"  # {source}" if source else ""))
        weights = sum(constant.nbytes for constant in program.constants)
        return "\n".join([*lines, f"weights: {weights:,} bytes; arena: {self.scratch_bytes:,} bytes"])

    def profile(self, feed: Mapping[str, Any], repeats: int = 10) -> "Profile":
        """Times each instruction, as the median of `repeats` runs."""
        from bbrt.runtime.profile import Profile

        repeats = whole_number("repeats", repeats, 1)
        self.run(feed)
        return Profile(self.program, [self.measure(feed) for _ in range(repeats)])


def _unpickle(data: Any, threads: int | None, max_memory: int | None, bind: Mapping[str, Any]) -> Model:
    from bbrt.loading import load

    return load(file.File(data, "the pickled model"), threads=threads, max_memory=max_memory, bind=bind)
