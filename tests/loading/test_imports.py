import re
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import run_python
from sketches import sketch

import bbrt

PACKAGE = Path(bbrt.__file__).parent
LAYERS = [
    ("errors", "tensor_types", "program"),
    ("_kernels", "kernels"),
    ("runtime",),
    ("compiler",),
    ("loading",),
    ("tracing",),
    ("roles",),
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}
IMPORT = re.compile(r"^ *(?:from ([\w.]+) c?import (\w*)|c?import ([\w.]+))", re.MULTILINE)


def imports():
    """Each layered source file, its layer, and the first two parts of a name that it imports."""
    for path in sorted(PACKAGE.rglob("*.p[yx]*")):
        name = path.relative_to(PACKAGE)
        if path.suffix in (".py", ".pyx", ".pxd") and (layer := name.parts[0].partition(".")[0]) in RANKS:
            for module, member, whole in IMPORT.findall(path.read_text("utf-8")):
                yield name.as_posix(), RANKS[layer], *f"{whole or module}.{member}".split(".")[:2]


def test_imports_run_one_way():
    upward = {(file, name) for file, rank, top, name in imports() if top == "bbrt" and RANKS.get(name, 0) > rank}
    assert upward == {("runtime/model.py", "loading")}


def test_the_runtime_needs_only_numpy():
    allowed = {*sys.stdlib_module_names, "bbrt", "numpy", "ml_dtypes", "cython", "cpython", "libc"}
    others = {(file, top) for file, rank, top, _ in imports() if rank <= RANKS["runtime"] and top not in allowed}
    assert others == {("runtime/hosted/images.py", "PIL")}  # optional, and imported only to decode an image


@pytest.fixture
def saved(tmp_path):
    bbrt.compile(sketch("float[n,4] x", "y = MatMul(x, w)", {"w": np.eye(4, dtype=np.float32)})).save(
        tmp_path / "m.bbrt"
    )
    return tmp_path / "m.bbrt"


def test_loading_imports_almost_nothing_and_starts_no_thread(saved):
    printed = run_python(
        """
        import os, sys, numpy
        def threads():
            return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0
        modules, before = set(sys.modules), threads()
        import bbrt
        assert bbrt.load(sys.argv[1])(numpy.ones((1, 4), "f")).tolist() == [[1] * 4] and threads() == before
        print(*(name for name in set(sys.modules) - modules if "bbrt" not in name and "cython" not in name))
        """,
        saved,
    )
    assert set(printed.split()) <= {"zlib"}
