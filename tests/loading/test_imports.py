import numpy as np
import pytest
from processes import run_python
from sketches import sketch

import bbrt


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
    assert set(printed.split()) <= {"gc"}
