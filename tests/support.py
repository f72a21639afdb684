"""Builds small models, and compares bbrt with ONNX Runtime on them."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import bbrt

ROOT = Path(__file__).parents[1]
OPSETS = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1}


def parse(text, opset=21):
    """A model from a graph in ONNX's text format, such as "(float[n] x) => (y) { y = Relu(x) }"."""
    imports = ", ".join(f'"{domain}": {version}' for domain, version in (OPSETS | {"": opset}).items())
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> test {text}")


def with_constants(model, **arrays):
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items())
    return model


def single(operator, inputs, constants=(), outputs=1, opset=21, domain="", open_axes=False, **attributes):
    """A one-node model and its feed. `inputs` are arrays or None; those at the positions in `constants` are stored."""
    arrays = {f"x{index}": np.asarray(array) for index, array in enumerate(inputs) if array is not None}
    stored = {name: arrays.pop(name) for name in (f"x{index}" for index in constants) if name in arrays}
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    results = [f"y{index}" for index in range(outputs)]
    ports = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim if open_axes else array.shape
        )
        for name, array in arrays.items()
    ]
    node = onnx.helper.make_node(operator, names, results, domain=domain, **attributes)
    graph = onnx.helper.make_graph([node], "test", ports, [onnx.ValueInfoProto(name=name) for name in results])
    imports = [onnx.helper.make_opsetid(*pair) for pair in (OPSETS | {"": opset}).items()]
    return with_constants(onnx.helper.make_model(graph, opset_imports=imports, ir_version=10), **stored), arrays


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def peer(model, feed):
    return session(model).run(None, feed)


def assert_close(found, expected, tolerance=1e-5):
    """Same type and shape. Floats agree to `tolerance` of the largest magnitude, and all else exactly."""
    expected = np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(found, expected)


def check(model, *feeds, expected=None, tolerance=1e-5):
    """Compares both the optimised and the plain program with `expected` or ONNX Runtime, and returns the optimised."""
    compiled = [bbrt.compile(model, optimize=optimize, threads=2) for optimize in (True, False)]
    for feed in feeds:
        wanted = peer(model, feed) if expected is None else expected
        for each in compiled:
            for found, result in zip(each.run(feed).values(), wanted, strict=True):
                assert_close(found, result, tolerance)
    return compiled[0]


def copies_of(compiled):
    """The type of each tensor that an instruction copies."""
    return [line.partition(" -> ")[2] for line in compiled.program.listing if line.startswith("movement.copy")]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def kernels_of(compiled):
    """The kernel of each instruction that does work."""
    names = [line.split()[0] for line in compiled.program.listing]
    return [name for name in names if name not in ("bind", "require", "allocate", "free", "move")]
