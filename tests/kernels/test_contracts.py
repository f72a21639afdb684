"""Contracts name a kernel's arguments, and nothing that breaks one reaches the kernel."""

import numpy as np
import onnx
import pytest
from guarded import run_guarded, run_in_order, step

from bbrt._kernels import Contract, find
from bbrt.chain_functions import Function
from bbrt.errors import RunError
from bbrt.kernels.arguments import arrange, encode_chain, overwritable_inputs, replace_parameter
from bbrt.program import ELEMENT_NAMES

X = np.arange(4, dtype=np.float32)


def bits(number):
    return int(np.float64(number).view(np.int64))


def test_element_types_have_the_numbers_of_onnx():
    for number, name in enumerate(ELEMENT_NAMES):
        if name not in ("object", "string"):
            assert onnx.helper.tensor_dtype_to_np_dtype(number).name == name
    assert ELEMENT_NAMES.index("string") == onnx.TensorProto.STRING


def test_arguments_take_the_order_and_types_of_the_structs():
    contract = find("normalize.layer").contract
    inputs, parameters = arrange(contract, dict(epsilon=1, bias="b", centred=True, x="x", first_axis=2, scale="s"))
    assert (inputs, parameters) == (["x", "s", "b"], [2, 1, bits(1)])
    assert replace_parameter(contract, parameters, "centred", False) == (2, 0, bits(1))


def test_a_repeated_parameter_is_counted():
    windows = [dict(before=3, dilation=2, stride=1), dict(before=6, dilation=5, stride=4)]
    assert arrange(find("patches.add").contract, dict(x="x", windows=windows))[1] == [2, 1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "arguments",
    [dict(start=0), dict(start=0, step=1, stop=4), dict(start=0, step=1, chain_steps=[]), dict(start=0, step=0.5)],
)
def test_arguments_must_be_those_of_the_contract(arguments):
    with pytest.raises(TypeError):
        run_guarded("positions.arange", np.empty(4, np.int64), **arguments)


@pytest.mark.parametrize("parameters", [[], [2, 7], [1, 7, 8], [-1, 7], [2**32 + 1, 7], [2**63 - 1, 7], [1, *[7] * 7]])
def test_a_count_must_match_what_follows_it(parameters):
    assert run_in_order("movement.sizes", [], [np.empty(1, np.int64)], [1, 7])[0] == 7
    with pytest.raises(RunError, match="do not agree"):
        run_in_order("movement.sizes", [], [np.empty(1, np.int64)], parameters)


def test_a_chain_is_whole_steps_and_only_where_one_is_taken():
    negate = encode_chain([step(Function.NEGATIVE, np.float32, 0, 0)])
    assert run_in_order("normalize.softmax", [X], [X], [0, 1, 0, *negate])[0].sum() == pytest.approx(-1)
    for kernel, inputs, parameters in [
        ("normalize.softmax", [X], [0, 1, 0, *negate[:-1]]),
        ("movement.copy", [X], negate),
        ("movement.copy", [X, X], []),
        ("elementwise.chain", [X], []),
    ]:
        with pytest.raises(RunError, match="do not agree"):
            run_in_order(kernel, inputs, [X], parameters)


def test_only_named_inputs_may_be_overwritten():
    assert overwritable_inputs(find("dense.product").contract, 6) == [3]
    assert overwritable_inputs(find("scatter.update").contract, 3) == [0]
    assert overwritable_inputs(find("elementwise.chain").contract, 2) == [0, 1]
    assert overwritable_inputs(find("matmul.product").contract, 3) == []


@pytest.mark.parametrize(
    "parameters", [dict(flag=False), dict(sizes=[0]), dict(axis=0, sizes=[0]), dict(count=0, sizes=[0], axis=0)]
)
def test_a_struct_that_an_instruction_cannot_hold_is_refused(parameters):
    with pytest.raises(TypeError, match="parameter"):
        Contract(outputs="any:dense", parameters=parameters)
