"""A compiled model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from bbrt.program import Port, Program
from bbrt.runtime.executor import Executor

if TYPE_CHECKING:
    from bbrt.runtime.profile import Profile


class Model(Executor):
    """Made by `bbrt.load` or `bbrt.compile`. Call it, or use `run`, from any number of threads."""

    def __init__(self, program: Program, threads: int | None = None, max_memory: int | None = None) -> None:
        super().__init__(program, threads or os.cpu_count() or 1, max_memory)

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

    def explain(self) -> str:
        """The op list: each instruction's kernel and shapes, and the nodes that were fused into it."""
        program = self.program
        lines = [f"input  {port!r}" for port in self.inputs] + [f"output {port!r}" for port in self.outputs]
        for number, (line, source) in enumerate(zip(program.listing, program.sources)):
            lines.append(f"{number:5} {line}" + (f"  # {source}" if source else ""))
        weights = sum(constant.nbytes for constant in program.constants)
        return "\n".join([*lines, f"weights: {weights:,} bytes; arena: {self.scratch_bytes:,} bytes"])

    def profile(self, feed: Mapping[str, Any], repeats: int = 10) -> Profile:
        """Times each instruction, as the median of `repeats` runs."""
        from bbrt.runtime.profile import Profile

        self.run(feed)
        return Profile(self.program, [self.measure(feed) for _ in range(repeats)])
