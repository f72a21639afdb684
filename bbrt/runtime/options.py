"""Checks the options of `load` and `compile`, and works out the default thread count."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from bbrt.errors import InputError
from bbrt.program import MAX_AXIS, MAX_RANK

PRECISIONS = ("f32", "bf16", "int8")
RUN_OPTIONS = ("threads", "max_memory", "bind")  # those of `load` that are not saved with a program
MAX_THREADS = 64  # of the pool


def whole_number(name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        bounds = f"from {least}" + (f" to {most}" if most < 2**63 - 1 else ", below 2**63")
        raise InputError(f"{name} must be a whole number {bounds}; found {value!r}")
    return int(value)


def _shape(name: Any, sizes: Any) -> tuple[int | str | None, ...]:
    if not isinstance(name, str) or not isinstance(sizes, list | tuple) or len(sizes) > MAX_RANK:
        raise InputError(f"shapes must map input names to tuples of up to {MAX_RANK} sizes; found {name!r}: {sizes!r}")
    what = f"a size in shapes[{name!r}] that is not a name or None"
    return tuple(size if isinstance(size, str | None) else whole_number(what, size, 0, MAX_AXIS) for size in sizes)


def compiler_options(
    shapes: Any = None,
    precision: Any = None,
    seed: Any = None,
    optimize: Any = None,
    skip_padding: Any = None,
    sequence_seed: Any = None,
) -> dict[str, Any]:
    """Those that were given, as plain data in one form, so that equal options compare equal."""
    if shapes is not None and not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict of shapes by input name; found {type(shapes).__name__}")
    if precision is not None and (not isinstance(precision, str) or precision not in PRECISIONS):
        raise InputError(f"precision must be {' or '.join(map(repr, PRECISIONS))}; found {precision!r}")
    for name, flag in (("optimize", optimize), ("skip_padding", skip_padding)):
        if not isinstance(flag, bool | None):
            raise InputError(f"{name} must be True or False; found {flag!r}")
    options = {
        "shapes": None if shapes is None else {name: _shape(name, shapes[name]) for name in sorted(shapes, key=str)},
        "precision": precision,
        "seed": None if seed is None else whole_number("seed", seed, 0),
        "sequence_seed": None if sequence_seed is None else whole_number("sequence_seed", sequence_seed, 0),
        "optimize": optimize,
        "skip_padding": skip_padding,
    }
    return {name: value for name, value in options.items() if value is not None}


def number_from_environment(name: str, least: int) -> int | None:
    text = os.environ.get(name, "").strip()
    return whole_number(name, int(text) if text.isdecimal() else text, least) if text else None


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def cpu_quota(membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> float:
    """How many CPUs' time the process's control groups, and those above them, allow it."""
    quota = float("inf")
    for line in _read(membership).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container sees its own group at the root, whatever that group is called outside.
        names = group.rstrip("/").split("/")
        for depth in range(1, len(names) + 1):
            path = "/".join(names[:depth])
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1, or 2
            words = " ".join(_read(f"{root}/{'cpu' if controllers else ''}{path}/{name}") for name in files).split()
            if len(words) == 2 and words[0].isdecimal():
                quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def _siblings(cpu: int, root: str) -> set[int]:
    found = {cpu}
    for run in _read(f"{root}/cpu{cpu}/topology/thread_siblings_list").replace(",", " ").split():
        first, _, last = run.partition("-")
        found.update(range(int(first), int(last or first) + 1))
    return found


def core_count(cpus: set[int], root: str = "/sys/devices/system/cpu") -> int:
    """How many physical cores these CPUs belong to: a core's hardware threads share its vector units."""
    if _read(f"{root}/smt/active").strip() == "0":
        return len(cpus)
    # Start-up waits for each file. Where a machine has two kinds of core, its first and last CPUs are one of each.
    if len(cpus) == os.cpu_count() and (width := len(_siblings(min(cpus), root))) == len(_siblings(max(cpus), root)):
        return max(1, len(cpus) // width)
    left, cores = set(cpus), 0
    while left:
        left -= _siblings(min(left), root)
        cores += 1
    return cores


def _openmp_threads() -> int | None:
    """Ray and joblib set this for their workers. It is shared with other libraries, so nonsense is passed over."""
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # the rest is for nested parallelism
    return int(text) if text.isdecimal() and int(text) else None


def _default_threads() -> int:
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    if len(cpus) == 1:
        return 1
    allowed = max(1, int(min(len(cpus), cpu_quota())))  # rounded down, or the quota would stall a run halfway
    if asked := _openmp_threads():
        return min(allowed, asked)
    # No x86 core has over two hardware threads, so a small share of a large machine need not be looked at.
    return allowed if 2 * allowed <= len(cpus) else min(allowed, core_count(cpus))


def thread_count(threads: Any) -> int:
    if threads is None:
        threads = number_from_environment("BBRT_NUM_THREADS", 1) or _default_threads()
    return min(whole_number("threads", threads, 1), MAX_THREADS)
