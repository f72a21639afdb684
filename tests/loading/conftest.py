import numpy as np
import pytest
from sketches import sketch


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BBRT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def dense():
    """A model whose weight is packed with padding, an input, and the right output."""
    generator = np.random.default_rng(0)
    w, b, x = (generator.integers(-4, 5, shape).astype(np.float32) for shape in ((96, 300), (300,), (3, 96)))
    return sketch("float[n,96] x", "p = MatMul(x, w) y = Add(p, b)", {"w": w, "b": b}), x, x @ w + b


@pytest.fixture
def compiles(monkeypatch):
    """Gains an item for each compile."""
    from bbrt.compiler.saving import saved_graph

    calls, compile_program = [], saved_graph.compile_program
    monkeypatch.setattr(saved_graph, "compile_program", lambda *given: calls.append(1) or compile_program(*given))
    return calls
