"""The test cases of the installed onnx package: its node tests, and its `simple` and `light` models."""

import os
import pickle
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"


class Case(NamedTuple):
    model: bytes
    data_sets: list  # of (inputs, expected outputs)
    rtol: float
    atol: float


def _plain(value):
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _read(folder, kind):
    return [onnx.load_tensor(path) for path in sorted(folder.glob(f"{kind}_*.pb"))]


def _contents(case):
    """A case's model and data sets, wherever onnx keeps them."""
    from onnx.backend.test.runner import Runner

    if case.model is not None:
        return case.model, case.data_sets
    if case.model_dir is not None:
        folders = sorted(Path(case.model_dir).glob("test_data_set_*"))
        model = onnx.load(Path(case.model_dir, "model.onnx"))
        return model, [(_read(folder, "input"), _read(folder, "output")) for folder in folders]
    path = DATA / "light" / Path(case.url).name
    model = onnx.load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [Runner.generate_dummy_data(value) for value in model.graph.input if value.name not in weights]
    return model, [(inputs, _read(path.parent, f"{path.stem}_output"))]


def _generate():
    from onnx.backend.test.loader import load_model_tests

    cases = {}
    for kind, label in [("node", "node"), ("simple", "simple"), ("real", "light")]:
        with warnings.catch_warnings(action="ignore"):  # some cases overflow or divide by zero on purpose
            found = load_model_tests(kind=kind)
        for case in found:
            model, data_sets = _contents(case)
            data_sets = [(_plain(list(inputs)), _plain(list(outputs))) for inputs, outputs in data_sets]
            contents = Case(model.SerializeToString(), data_sets, case.rtol, case.atol)
            cases[f"{label}-{case.name.removeprefix('test_')}"] = pickle.dumps(contents)
    return dict(sorted(cases.items()))


def pickled_cases(folder):
    """Each case by name. onnx takes seconds to compute them, so they are kept in `folder`."""
    path = folder / f"onnx-{onnx.__version__}-numpy-{np.__version__}.pickle"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(_generate()))
        partial.replace(path)
    return pickle.loads(path.read_bytes())


def assert_matches(found, expected, rtol=1e-3, atol=1e-7):
    """ONNX's own comparison, which also insists on each sequence's length and on absent optionals."""
    if expected is None:
        assert found is None
    elif isinstance(expected, list):
        assert isinstance(found, list)
        assert len(found) == len(expected)
        for item, expected_item in zip(found, expected):
            assert_matches(item, expected_item, rtol, atol)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_matches(np.array(list(found.values())), np.array(list(expected.values())), rtol, atol)
    else:
        assert isinstance(found, np.ndarray)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if "float" in expected.dtype.name or expected.dtype.kind == "c":
            wide = np.result_type(np.float64, expected.dtype if expected.dtype.kind == "c" else np.float64)
            rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol  # two units in the last place
            np.testing.assert_allclose(found.astype(wide), expected.astype(wide), rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(found, expected)
