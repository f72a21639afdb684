"""What the two commands share: their options, the choice of what to run, and a clean environment."""

import argparse
import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

from benchmarks.runtimes import Settings

# These would make OpenBLAS choose slower kernels than a user gets.
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def group(self) -> str: ...


Item = TypeVar("Item", bound=Named)


def restart_without_blas_overrides() -> None:
    """OpenBLAS reads them when it is loaded, so unsetting them in this process would come too late."""
    if any(name in os.environ for name in BLAS_OVERRIDES):
        environment = {name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDES}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _matches(item: Named, pattern: str) -> bool:
    return pattern == item.group or fnmatchcase(item.name, pattern) or item.name.startswith(f"{pattern}_")


def parse_command_line(
    program: str, description: str | None, items: Sequence[Item], default_names: Sequence[str], seconds: float
) -> tuple[list[Item], Settings, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog=program, description=description)
    parser.add_argument("names", nargs="*", help="names, their first words, wildcard patterns or groups")
    parser.add_argument("--threads", type=int, default=1, help="for every runtime (default: 1)")
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32", help="for bbrt and OpenVINO")
    parser.add_argument("--seconds", type=float, default=seconds, help="of timing per row (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON, and the table on standard error")
    parser.add_argument("--list", action="store_true", help="print the groups and names")
    options = parser.parse_args()
    if options.threads < 1 or options.seconds <= 0:
        parser.error("--threads and --seconds must be positive")
    patterns = options.names or (["*"] if options.list else default_names)
    if unknown := [pattern for pattern in patterns if not any(_matches(item, pattern) for item in items)]:
        parser.error(f"nothing is called {', '.join(unknown)}; see --list")
    chosen = [item for item in items if any(_matches(item, pattern) for pattern in patterns)]
    if options.list:
        print("\n".join(f"{item.group:12} {item.name}" for item in chosen))
        parser.exit()
    return chosen, Settings(options.threads, options.precision), options
