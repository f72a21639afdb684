"""Small graphs, each of a kind that has broken some runtime. Their expected outputs are model-labelled."""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_cases import assert_matches

import bbrt

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()]


def arrays(described):
    return {name: np.array(each["values"], each["dtype"]).reshape(each["shape"]) for name, each in described.items()}


@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("optimize", [True, False], ids=["optimised", "plain"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case, optimize, is_open, tmp_path):
    feed, expected = arrays(case["inputs"]), arrays(case["outputs"])
    shapes = {name: [None] * array.ndim for name, array in feed.items()} if is_open else None
    compiled = bbrt.compile(onnx.parser.parse_model(case["model"]), optimize=optimize, shapes=shapes)
    compiled.save(tmp_path / "case.bbrt")
    for model in (compiled, bbrt.load(tmp_path / "case.bbrt")):
        found = model.run(feed)
        assert [name for name in found if name in expected] == list(expected)  # a case may leave outputs unlabelled
        assert_matches([found[name] for name in expected], list(expected.values()), case["rtol"], case["atol"])
        assert not any(np.shares_memory(*pair) for pair in itertools.combinations([*found.values(), *feed.values()], 2))
