"""The registry against every schema of ONNX's and ONNX Runtime's, and against the page that lists it."""

import inspect
from collections import ChainMap

import onnx
import pytest
from microsoft_support import DOMAIN, defaults_of
from onnxruntime.capi._pybind_state import get_all_operator_schema, get_all_opkernel_def
from support import check, normal, peer, single

from bbrt.compiler.frontend.messages import attribute_value
from bbrt.compiler.frontend.ops.microsoft.attention import attend_projected
from bbrt.compiler.frontend.ops.microsoft.experts import _activated
from bbrt.compiler.frontend.ops.standard.integer_products import _convolved_sums
from bbrt.compiler.frontend.ops.standard.recurrent import _activations, _recurrent
from bbrt.compiler.frontend.registry import Operator, operator_of, operators
from bbrt.compiler.frontend.schemas import OPSETS, has_function_body, schema_of
from bbrt.compiler.ir.graph import Operation
from docs import generate_operators

CPU_KERNELS = {
    (each.domain, each.op_name) for each in get_all_opkernel_def() if each.provider == "CPUExecutionProvider"
}
# These forms of opset 1 were soon replaced, and ONNX Runtime has no kernels for them.
ABANDONED = {("Pad", 1), ("Tile", 1), ("Upsample", 1)}
# Some schemas call these optional, but give them no default, and the operator means nothing without them.
NEEDED = {"cats_int64s", "cats_strings", "coefficients", "inputdimensions", "kernel_shape", "shape"}
RECURRENT = [_recurrent, _activations]
# What takes the attributes that these operators pass on.
PASSED_ON = {
    "Attention": [attend_projected],
    "CastLike": [("", "Cast")],
    "ConvInteger": [_convolved_sums],
    "ConvTransposeWithDynamicPads": [("", "ConvTranspose")],
    "DynamicQuantizeLSTM": [("", "LSTM"), *RECURRENT],
    "FusedConv": [("", "Conv")],
    "GRU": RECURRENT,
    "LSTM": RECURRENT,
    "MoE": [_activated],
    "NhwcMaxPool": [("", "MaxPool")],
    "QAttention": [attend_projected],
    "QEmbedLayerNormalization": [(DOMAIN, "EmbedLayerNormalization")],
    "QLinearAveragePool": [("", "AveragePool")],
    "QLinearConv": [_convolved_sums],
    "QMoE": [_activated],
    "RNN": RECURRENT,
}
# These take any attribute, and look for those that they know.
READ_BY_NAME = {"Constant", "LabelEncoder", "QLinearSoftmax", "TreeEnsembleClassifier", "TreeEnsembleRegressor"}


def operation_of(schema):
    return Operation(schema.domain, schema.name, schema.since_version)


def registered(schemas):
    keys = operators().keys()
    return [
        pytest.param(schema, id=f"{schema.domain}.{schema.name}-{schema.since_version}")
        for schema in sorted(schemas, key=operation_of)
        if (schema.domain, schema.name) in keys and (schema.name, schema.since_version) not in ABANDONED
    ]


STANDARD = [
    each for each in onnx.defs.get_all_schemas_with_history() if each.since_version <= OPSETS.get(each.domain, 0)
]
# Those that are deprecated only mark the opset at which ONNX Runtime stops taking an operator.
OWN = [
    each
    for each in get_all_operator_schema()
    if (each.domain, each.name) in CPU_KERNELS and not each.deprecated and schema_of(operation_of(each)) is None
]


def takers(schema):
    """The operator, and the functions that take the attributes which it passes on without naming them."""
    operator = operator_of(operation_of(schema))
    targets = PASSED_ON[schema.name] if operator.takes_any_attributes else []
    return [operator, *(operators()[each] if isinstance(each, tuple) else Operator(each) for each in targets)]


@pytest.mark.parametrize("schema", registered(STANDARD + OWN))
def test_all_that_a_schema_allows_may_be_given_or_left_out(schema):
    operator, known = operator_of(operation_of(schema)), schema_of(operation_of(schema))
    assert operator.takes_any_inputs or len(schema.inputs) <= len(operator.inputs)
    optional = {name for name, each in zip(operator.inputs, schema.inputs) if each.option.name == "Optional"}
    assert not operator.required & optional
    present = {name for name, each in schema.attributes.items() if each.required} | set(known.defaults if known else ())
    asked = operator.required & (operator.attributes | schema.attributes.keys())
    if schema.name == "Gradient":
        asked -= {"body"}  # a pass supplies it
    assert asked <= present | NEEDED
    if schema.name not in READ_BY_NAME:
        accepted = {name for each in takers(schema) for name in (*each.attributes, *each.inputs)}
        assert schema.attributes.keys() - {"consumed_inputs"} <= accepted


@pytest.mark.parametrize("schema", [each for each in registered(OWN) if each.values[0].name not in READ_BY_NAME])
def test_defaults_are_onnx_runtimes(schema):
    parameters = ChainMap(*(inspect.signature(each.function).parameters for each in takers(schema)))
    for name, proto in defaults_of(schema).items():
        default = parameters[name].default
        if default is inspect.Parameter.empty:  # then the attribute goes on to a standard operator, with its schema
            default = schema_of(Operation(*PASSED_ON[schema.name][0], OPSETS[""])).defaults[name]
        assert default == pytest.approx(attribute_value(proto)), name


def test_onnx_runtimes_operators_are_run_or_listed_as_refused():
    missing = {
        (domain, name)
        for domain, name in CPU_KERNELS
        if (domain, name) not in operators() and not has_function_body(Operation(domain, name, OPSETS.get(domain, 1)))
    }
    listed = {(DOMAIN, name) for names in generate_operators.REFUSED.values() for name in names.split()}
    assert {key for key in missing if key[0] != "com.microsoft.nchwc"} <= listed
    assert not listed & operators().keys()


def test_the_page_of_operators_is_current():
    page = generate_operators.PAGE.read_text(encoding="utf-8")
    assert page == generate_operators.page(), "run `python -m docs.generate_operators`"
    assert [name for name in generate_operators.HOST if f"| {name} |" not in page] == []


def test_hints_are_ignored():
    check(*single("Reshape", [normal(2, 3)], opset=1, shape=[3, 2], consumed_inputs=[0]))
    check(*single("Relu", [normal(2, 3)], __note="from a tool"))


@pytest.mark.parametrize(("name", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_the_first_recurrent_layers_run_on_their_defaults(name, gates):
    inputs = [normal(3, 2, 4), normal(1, gates * 5, 4), normal(1, gates * 5, 5)]
    expected = peer(*single(name, inputs, outputs=2, hidden_size=5))
    check(*single(name, inputs, outputs=2, opset=1, hidden_size=5), expected=expected)
