import pytest

import bbrt
from benchmarks.comparison import TOLERANCE, difference
from benchmarks.runtimes import Settings, open_onnxruntime


def pytest_ignore_collect(config):
    """These import the `models` extra. Where they are asked for, a missing package is an error and not a skip."""
    return "not models" in config.option.markexpr or None


@pytest.fixture
def check_model(tmp_path):
    """Compares a model file with ONNX Runtime, from .onnx and from .bbrt. `-rP` shows the largest differences."""

    def check(path, feeds, tolerance=TOLERANCE):
        compiled = bbrt.compile(path)
        assert not compiled.program.host_calls
        saved = tmp_path / "model.bbrt"
        compiled.save(saved)
        loaded = bbrt.load(saved)
        saved.unlink()  # it stays mapped, and pytest would keep gigabytes of these
        oracle = open_onnxruntime(str(path), Settings())
        differences = []
        for feed in feeds:
            found = compiled.run(feed)
            for (name, output), expected in zip(found.items(), oracle.run(feed), strict=True):
                differences.append(difference(output, expected))
                assert differences[-1] <= tolerance, f"{name} of shape {output.shape}, against {expected.shape}"
            assert all(difference(output, found[name]) == 0 for name, output in loaded.run(feed).items())
        print(f"largest difference: {max(differences):.1e}")

    return check
