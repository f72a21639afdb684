"""ONNX Runtime's own operators: their schemas, and comparisons with its results."""

import functools

import numpy as np
import onnx
from onnxruntime import OrtValue
from onnxruntime.capi._pybind_state import get_all_operator_schema
from support import check, kernels_of, session, single

from docs.generate_operators import is_marked_truly

DOMAIN = "com.microsoft"


def defaults_of(schema):
    """The attributes to which one of ONNX Runtime's schemas gives a default, as protos."""
    protos = {name: onnx.AttributeProto.FromString(each._default_value) for name, each in schema.attributes.items()}
    return {name: proto for name, proto in protos.items() if proto.type}


@functools.cache
def _schemas():
    return {schema.name: schema for schema in get_all_operator_schema() if schema.domain == DOMAIN}


def microsoft(name, inputs, **options):
    return single(name, inputs, domain=DOMAIN, **options)


def compare(name, inputs, unused=(), tolerance=1e-5, **options):
    """With fixed sizes, and then with open ones and every default spelled out. Gives the latter's kernels.

    ONNX Runtime does not write the `unused` outputs.
    """
    for open_axes in (False, True):
        model, feed = microsoft(name, inputs, open_axes=open_axes, **options)
        node = model.graph.node[0]
        if open_axes:
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(proto for key, proto in defaults_of(_schemas()[name]).items() if key not in given)
        for index in reversed(unused):
            node.output[index] = ""
            del model.graph.output[index]
        compiled = check(model, feed, tolerance=tolerance)
        assert is_marked_truly(name, compiled.program), "correct docs/generate_operators.py"
    return kernels_of(compiled)


def peer_in_place(model, feed, names):
    """ONNX Runtime's results, with its outputs after the first written into copies of the inputs of these names."""
    runner = session(model)
    binding = runner.io_binding()
    values = {name: OrtValue.ortvalue_from_numpy(array.copy()) for name, array in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    for index, name in enumerate(names, 1):
        binding.bind_ortvalue_output(f"y{index}", values[name])
    runner.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def integers(*rows):
    return np.array(rows, np.int32)
