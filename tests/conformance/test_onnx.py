"""Every case of the onnx package, directly and after save and load. Pick some with `-k`, such as `-k gather`."""

import tomllib
from pathlib import Path

import onnx
import pytest
from onnx_cases import assert_matches

import bbrt
import bbrt.backend
from docs.generate_operators import is_marked_truly

REMAINING = tomllib.loads(Path(__file__).with_name("remaining.toml").read_text())


def check(prepared, case):
    assert case.data_sets
    for inputs, expected in case.data_sets:
        assert_matches(list(prepared.run(inputs)), expected, case.rtol, case.atol)


def test_case(case_name, case, request, tmp_path_factory):
    if case_name in REMAINING:
        request.applymarker(pytest.mark.xfail(reason=REMAINING[case_name], strict=True))
    model = onnx.load_from_string(case.model)
    prepared = bbrt.backend.prepare(model, seed=0)  # or a random case could pass by chance
    check(prepared, case)
    path = tmp_path_factory.getbasetemp() / "case.bbrt"
    prepared.model.save(path)
    loaded = bbrt.load(path)
    check(bbrt.backend.BackendRep(loaded), case)
    if len(model.graph.node) == 1 and not any(attribute.g.node for attribute in model.graph.node[0].attribute):
        assert is_marked_truly(model.graph.node[0].op_type, loaded.program), "correct docs/generate_operators.py"
    if case_name.startswith("node-") and "expanded" not in case_name:
        for port in model.graph.input:  # so that an operator must get from the run each rank and size that it needs
            if port.type.HasField("tensor_type"):
                port.type.tensor_type.ClearField("shape")
        check(bbrt.backend.prepare(model, seed=0), case)
