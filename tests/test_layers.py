"""A file's place says what it may import: its own folder, and those ranked below. Imports inside functions count."""

import graphlib
import re
import sys
from pathlib import Path

import bbrt

PACKAGE = Path(bbrt.__file__).parent
# Lowest first. Those on one line may not import one another.
LAYERS = """
    errors tensor_types chain_functions reduction_kinds discovery terminal _forks _manifest
    program _cpu _libraries
    kernels.base
    _kernels
    kernels.tensors kernels.classical
    kernels.products
    kernels.images kernels.sequences
    kernels
    runtime
    compiler.ir
    compiler.primitives
    compiler.transforms
    compiler.optimize
    compiler.schedule
    compiler.frontend
    compiler.frontend.ops.standard
    compiler.frontend.ops.ml compiler.frontend.ops.microsoft
    compiler.frontend.ops
    compiler
    compiler.saving
    loading
    quantizing tracing ort backend decoding
    roles op random cli
    ray __main__
"""
RANKS = {f"bbrt.{name}": rank for rank, line in enumerate(LAYERS.split("\n")) for name in line.split()}
IMPORT = re.compile(r"^ *(?:from ([\w.]+) c?import (\([^)]*\)|.*)|c?import ([\w.]+))", re.MULTILINE)
FILES = {}
for path in sorted(PACKAGE.rglob("*")):
    if path.suffix in (".py", ".pyx", ".pxd") and path != PACKAGE / "__init__.py":  # which imports on first use
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        FILES.setdefault(name, []).append(path)


def imports(module, files=slice(None)):
    for path in FILES[module][files]:
        for source, members, whole in IMPORT.findall(path.read_text("utf-8")):
            for name in [whole] if whole else [f"{source}.{member}" for member in re.findall(r"\w+", members)]:
                yield name if whole or name in FILES else source


def layer(module):
    """A part of a package that is not ranked by itself, such as optimize/patterns, has its package's rank."""
    while module not in RANKS:
        assert "." in module, "every folder needs a rank"
        module = module.rpartition(".")[0]
    return module


def test_imports_run_downwards():
    pairs = [(module, other) for module in FILES for other in imports(module) if other in FILES]
    upward = {(a, b) for a, b in pairs if layer(a) != layer(b) and RANKS[layer(a)] <= RANKS[layer(b)]}
    assert len(pairs) > 1000 and not upward


def test_every_folder_of_the_compiler_and_the_kernels_is_ranked():
    folders = [path.parent for package in ("compiler", "kernels") for path in PACKAGE.glob(f"{package}/*/__init__.py")]
    assert {f"bbrt.{folder.parent.name}.{folder.name}" for folder in folders} <= RANKS.keys()


def test_there_are_no_cycles():
    """Of a Cython module with a .pxd, others see only that."""
    graphlib.TopologicalSorter({module: set(imports(module, slice(1))) - {module} for module in FILES}).prepare()


def outside(module):
    known = {*sys.stdlib_module_names, "bbrt", "numpy", "ml_dtypes", "cython", "cpython", "libc"}
    return {name.partition(".")[0] for name in imports(module)} - known


def test_the_runtime_needs_only_numpy():
    low = [module for module in FILES if RANKS[layer(module)] <= RANKS["bbrt.runtime"]]
    others = {(module, name) for module in low for name in outside(module)}
    assert others == {("bbrt.runtime.hosted.images", "PIL")}  # optional, and imported only to decode an image


def test_only_the_front_end_of_the_compiler_reads_onnx():
    readers = {module for module in FILES if module.startswith("bbrt.compiler") and "onnx" in outside(module)}
    assert readers and all(module.startswith("bbrt.compiler.frontend") for module in readers)
