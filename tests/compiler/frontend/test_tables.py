"""The generated tables and our own protobuf classes, against the onnx package."""

import numpy as np
import onnx
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from processes import run_python
from sketches import sketch

import bbrt
from bbrt.compiler.frontend import messages, registry, schemas
from bbrt.compiler.frontend.editing import whole_model
from bbrt.compiler.frontend.reading import read_model
from bbrt.compiler.frontend.tables.descriptor import ONNX_PROTO
from bbrt.compiler.frontend.tables.operators import FILES
from bbrt.compiler.ir.graph import Operation

UNKNOWN_FIELD = b"\xc2\x3e\x06future"  # number 1000


def declarations(messages, enums):
    for enum in enums:
        yield from ((enum.name, value.name, value.number) for value in enum.value)
    for message in messages:
        yield from ((message.name, f.name, f.number, f.type, f.label, f.type_name) for f in message.field)
        yield from declarations(message.nested_type, message.enum_type)


def test_every_field_is_as_onnx_declares_it():
    ours, theirs = map(FileDescriptorProto.FromString, (ONNX_PROTO, onnx.ModelProto.DESCRIPTOR.file.serialized_pb))
    found, expected = (set(declarations(file.message_type, file.enum_type)) for file in (ours, theirs))
    assert len(found) > 150 and found <= expected
    assert found == expected or onnx.defs.onnx_opset_version() > schemas.OPSETS[""]


def test_every_schema_in_every_opset_is_as_onnx_gives_it():
    names = {(each.domain, each.name) for each in onnx.defs.get_all_schemas_with_history()}
    checked = 0
    for domain, name in names:
        for opset in range(schemas.OPSETS.get(domain, 0) + 1):
            ours = schemas.schema_of.__wrapped__(Operation(domain, name, opset))
            assert (ours is not None) == onnx.defs.has(name, opset, domain), (name, opset)
            if ours:
                theirs = onnx.defs.get_schema(name, opset, domain)
                assert ours == schemas.summary_of(theirs), (name, opset)
                checked += 1
    assert checked > 3000


def test_a_schema_says_what_the_specification_does():
    gemm, concat = (schemas.schema_of(Operation("", name, 13)) for name in ("Gemm", "Concat"))
    assert gemm.defaults == {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0} and not gemm.is_variadic
    assert concat == (("T",), True, 1, 1, {"axis": onnx.AttributeProto.INT}, {}, False)


def test_attributes_are_as_onnx_gives_them():
    tensor, graph = onnx.helper.make_tensor("t", 1, [1], [2]), onnx.GraphProto(name="g")
    kind, sparse = onnx.helper.make_tensor_type_proto(1, [2]), onnx.helper.make_sparse_tensor(tensor, tensor, [3])
    for item in (1, 0.5, tensor, graph, kind, sparse):
        for value in (item, [item, item]):
            attribute = onnx.helper.make_attribute("a", value)
            assert messages.attribute_value(attribute) == onnx.helper.get_attribute_value(attribute)
    assert messages.attribute_value(onnx.helper.make_attribute("a", ["é", ""])) == ["é", ""]


def test_the_index_of_operators_is_current():
    """If not, run `python -m scripts.generate_tables`."""
    printed = run_python("from scripts.generate_tables import *; print(text_of(operator_lines()), end='')")
    scope = {}
    exec(printed, scope)
    assert scope["FILES"] == FILES


def test_an_operator_missing_from_the_index_is_found():
    code = """
        from bbrt.compiler.frontend import registry
        registry._HOMES.clear()
        print(registry.operator_of(registry.Operation("", "Det", 22)).function.__name__)
    """
    assert run_python(code) == "Det\n"
    assert registry.operator_of(Operation("", "Absent", 22)) is None


def test_an_opset_newer_than_the_table_is_asked_of_onnx(monkeypatch):
    monkeypatch.setitem(schemas.OPSETS, "", 12)
    monkeypatch.setitem(schemas.SCHEMAS, "", {})
    schemas.schema_of.cache_clear()
    try:
        x = np.array([-1, 2], np.float32)
        found = bbrt.compile(sketch("float[2] x", "y = LeakyRelu(x)"))(x)
        np.testing.assert_allclose(found, [-0.01, 2])  # by the schema's default
    finally:
        schemas.schema_of.cache_clear()


def test_an_opset_newer_than_onnx_is_refused():
    model = sketch("float[2] x", "y = Relu(x)")
    model.opset_import[0].version = onnx.defs.onnx_opset_version() + 1
    with pytest.raises(bbrt.ModelError, match="newer than the installed onnx"):
        bbrt.compile(model)


def test_unknown_fields_are_kept():
    model = sketch("float[2,600] x", "y = Add(x, w)", {"w": np.ones(600, np.float32)})
    for message in (model, model.graph, model.graph.node[0], model.graph.initializer[0]):
        message.MergeFromString(UNKNOWN_FIELD)
    assert read_model(model.SerializeToString()).proto.SerializeToString().count(UNKNOWN_FIELD) == 4
    assert whole_model(model.SerializeToString()) == model
    assert whole_model(model) == model


@pytest.mark.parametrize("first", ["import onnx", "import bbrt.compiler"])
def test_either_import_order_works(first):
    code = f"""
        {first}
        import bbrt.compiler, numpy, onnx.parser
        model = onnx.parser.parse_model('<opset_import: ["": 21]> g (float[2] x) => (y) {{ y = Neg(x) }}')
        for source in (model, model.SerializeToString()):
            print(*bbrt.compile(source)(numpy.ones(2, "f")), *bbrt.from_onnx(source).outputs)
    """
    assert run_python(code) == "-1.0 -1.0 y\n" * 2


def test_a_first_load_imports_only_what_the_model_needs(tmp_path):
    weights = {"k": np.ones((4, 3, 3, 3), np.float32), "w": np.ones((6, 6), np.float32)}
    body = "c = Conv(x, k) h = Cast<to=10>(c) f = Cast<to=1>(h) m = MatMul(f, w) s = Softmax(m) y = ReduceMax(s)"
    onnx.save(sketch("float[n,3,8,8] x", body, weights), tmp_path / "m.onnx")
    code = """
        import os, sys, numpy, bbrt
        os.environ["BBRT_CACHE_DIR"] = sys.argv[2]
        bbrt.load(sys.argv[1])(numpy.ones((1, 3, 8, 8), "f"))
        print(*sys.modules)
    """
    modules = set(run_python(code, tmp_path / "m.onnx", tmp_path / "cache").split())
    assert f"{registry.PACKAGE}.standard.convolution" in modules
    assert not modules & {"onnx", "ml_dtypes", f"{registry.PACKAGE}.microsoft", "bbrt.compiler.transforms"}
