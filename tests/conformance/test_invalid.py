"""ONNX's node tests, made wrong in the ways that a dead arm of an If can be. They may be refused, but as bad models."""

import os
import pickle
import random
from contextlib import suppress

import onnx
from onnx import TensorProto
from onnx_cases import pickled_cases
from support import with_constants

import bbrt

ROUNDS = int(os.environ.get("BBRT_EXAMPLES", "6"))  # for each operator
ELEMENTS = [TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING, TensorProto.UINT8]
ELEMENTS += [TensorProto.DOUBLE, TensorProto.FLOAT16]
NUMBERS = [0, 1, -1, 2, 5, -9, 2**40]


def change_input(model, random):
    tensor = random.choice(model.graph.input).type.tensor_type
    axes, change = tensor.shape.dim, random.choice(["drop", "drop", "scalar", "add", "size", "open", "element"])
    if change == "element" or not tensor.elem_type:
        tensor.elem_type = random.choice(ELEMENTS)
    elif change == "add" or not axes:
        axes.add().dim_value = random.choice([1, 2])
    elif change == "scalar":
        del axes[:]
    elif change == "drop":
        del axes[random.randrange(len(axes))]
    elif change == "size":
        random.choice(axes).dim_value = random.choice([1, 2, 7])
    else:
        for axis in axes:
            axis.Clear()


def change_every_rank(model, random):
    for port in model.graph.input:
        del port.type.tensor_type.shape.dim[: random.choice([1, 2, 9])]


def change_constant(model, random):
    tensor = random.choice(model.graph.initializer)
    array = onnx.numpy_helper.to_array(tensor)
    array = random.choice([array.ravel(), array[None], array.ravel()[:1], array.ravel()[:0], array * 0, array * 9])
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def change_attribute(model, random):
    attributes = model.graph.node[0].attribute
    attribute = random.choice(attributes)
    if random.random() < 0.2:
        attributes.remove(attribute)
    elif values := attribute.ints or attribute.floats or attribute.strings:
        if values is attribute.ints and random.random() < 0.5:
            values[random.randrange(len(values))] = random.choice(NUMBERS)
        else:
            del values[random.choice([0, -1]) :]
    elif attribute.type == attribute.INT:
        attribute.i = random.choice(NUMBERS)
    elif attribute.type == attribute.STRING:
        attribute.s = b"other"


def leave_out_input(model, random):
    inputs = model.graph.node[0].input
    inputs[random.randrange(len(inputs))] = ""


def changed(case, random):
    model = onnx.load_from_string(case.model)
    others = list(zip(model.graph.input, case.data_sets[0][0]))[1:]
    if others and random.random() < 0.4 and all(hasattr(array, "dtype") for _, array in others):
        with_constants(model, **{port.name: array for port, array in others})
        del model.graph.input[1:]
    changes = [change_input] * 4 + [change_every_rank] * 2 + [leave_out_input] if model.graph.input else []
    changes += [change_constant] * 3 if model.graph.initializer else []
    changes += [change_attribute] * 4 if model.graph.node[0].attribute else []
    if changes:
        random.choice(changes)(model, random)
    return model


def cases_by_operator(folder):
    grouped = {}
    for name, pickled in pickled_cases(folder).items():
        if name.startswith("node-") and "expanded" not in name and len(pickled) < 100_000:
            case = pickle.loads(pickled)
            grouped.setdefault(onnx.load_from_string(case.model).graph.node[0].op_type, []).append(case)
    return grouped


def test_an_invalid_node_is_no_fault_of_the_compiler(pytestconfig):
    refused = total = 0
    for operator, cases in cases_by_operator(pytestconfig.cache.mkdir("onnx_cases")).items():
        generator = random.Random(f"{operator} {os.environ.get('BBRT_SEED', '0')}")
        for _ in range(ROUNDS):
            total, refused = total + 1, refused + 1
            with suppress(bbrt.ModelError):
                bbrt.compile(changed(generator.choice(cases), generator))
                refused -= 1
    assert total / 5 < refused < total
