import os
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from bbrt import ModelError
from bbrt.compiler.frontend.reading import read_model
from bbrt.program import ELEMENT_NAMES, dtype_of

WEIGHT = np.arange(600, dtype=np.float32).reshape(20, 30)


def holding(*tensors, nodes=()):
    return helper.make_model(helper.make_graph(nodes, "graph", [], [], tensors))


def first_array(source):
    source = read_model(source)
    return source.array(source.proto.graph.initializer[0])


def external(location, **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=WEIGHT.shape, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return holding(tensor).SerializeToString()


@pytest.mark.parametrize("element", [code for code in range(1, len(ELEMENT_NAMES)) if code != TensorProto.STRING])
def test_every_type_in_every_encoding(element):
    for count in (0, 1, 7, 4099):
        values = (2 ** (np.arange(count) % 3) if "e8m0" in ELEMENT_NAMES[element] else np.arange(count) % 3 - 1).astype(
            dtype_of(element)
        )
        for tensor in (numpy_helper.from_array(values, "w"), helper.make_tensor("w", element, [count], values)):
            expected = numpy_helper.to_array(tensor)
            for source in (holding(tensor), holding(tensor).SerializeToString()):
                found = first_array(source)
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
                assert found.tobytes() == expected.tobytes()


def test_strings_are_objects():
    texts = np.array([["é\0", ""]] * 400, object)
    found = first_array(holding(numpy_helper.from_array(texts)))
    assert found.dtype == object and found.tolist() == texts.tolist()


def test_names_that_are_not_utf8_are_escaped():
    data = holding(nodes=[helper.make_node("Relu", ["x?"], ["y"], "n?")]).SerializeToString()
    (node,) = read_model(data.replace(b"?", b"\xff")).proto.graph.node
    assert (node.name, node.input) == (r"n\xff", [r"x\xff"])


def test_large_tensors_are_viewed_at_any_depth():
    constant = helper.make_node("Constant", [], ["c"], value=helper.make_tensor("c", 1, WEIGHT.shape, WEIGHT))
    branch = helper.make_graph([constant], "branch", [], [], [numpy_helper.from_array(WEIGHT, "w")])
    data = holding(nodes=[helper.make_node("If", ["p"], ["y"], then_branch=branch)]).SerializeToString()
    source = read_model(data)
    branch = source.proto.graph.node[0].attribute[0].g
    for tensor in (branch.initializer[0], branch.node[0].attribute[0].t):
        np.testing.assert_array_equal(source.array(tensor), WEIGHT)
        assert np.shares_memory(source.array(tensor), np.frombuffer(data, np.uint8))


def test_the_callers_proto_is_untouched():
    proto = holding(numpy_helper.from_array(WEIGHT, "w"))
    before = proto.SerializeToString()
    read_model(proto).proto.graph.name = "changed"
    assert proto.SerializeToString() == before


def test_a_file_over_two_gigabytes(tmp_path):
    def length(size):
        return bytes([size >> shift & 127 | 128 for shift in (0, 7, 14, 21)] + [size >> 28])

    size = 3 << 30
    head = TensorProto(name="w", data_type=TensorProto.UINT8, dims=[3, 1 << 30]).SerializeToString()
    for tag in (b"\x4a", b"\x2a", b"\x3a"):  # raw_data, initializer, graph
        head = head + tag + length(size) if tag == b"\x4a" else tag + length(len(head) + size) + head
    with open(tmp_path / "large.onnx", "wb") as file:
        file.write(head)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\x07")
    assert first_array(tmp_path / "large.onnx")[2, -2:].tolist() == [0, 7]


def test_one_file_per_tensor_keeps_no_descriptor_open(tmp_path):
    proto = holding(*(numpy_helper.from_array(WEIGHT + index, f"w{index}") for index in range(20)))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = len(os.listdir("/dev/fd"))
    source = read_model(tmp_path / "m.onnx")
    assert len(os.listdir("/dev/fd")) <= before and len(source.data_files) == 20
    np.testing.assert_array_equal(source.array(source.proto.graph.initializer[19]), WEIGHT + 19)


@pytest.mark.parametrize("location", ["data", "./data", "inner/../data"])
@pytest.mark.parametrize("length", [{}, {"length": 0}, {"length": 2400}])
def test_external_data_takes_what_its_shape_needs(tmp_path, location, length):
    (tmp_path / "inner").mkdir()
    (tmp_path / "data").write_bytes(b"pad" + WEIGHT.tobytes() + b"the next tensor")
    (tmp_path / "m.onnx").write_bytes(external(location, offset=3, checksum="0", **length))
    np.testing.assert_array_equal(first_array(tmp_path / "m.onnx"), WEIGHT)


@pytest.mark.parametrize(
    "element, shape, expected",
    [(TensorProto.INT4, [3], [1, 2, 3]), (TensorProto.UINT8, [], 0x21), (TensorProto.FLOAT, [0], [])],
)
def test_external_data_of_odd_sizes_needs_no_length(tmp_path, element, shape, expected):
    tensor = TensorProto(name="w", data_type=element, dims=shape, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="data")
    (tmp_path / "data").write_bytes(b"\x21\x43\x65")
    (tmp_path / "m.onnx").write_bytes(holding(tensor).SerializeToString())
    assert first_array(tmp_path / "m.onnx").tolist() == expected


@pytest.mark.parametrize("blobs", [("blobs/a", "blobs/b"), ("blobs/01/a", "blobs/02/b")])
def test_hugging_face_links(tmp_path, blobs):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    files = {"m.onnx": external("m.data", offset=3), "m.data": b"pad" + WEIGHT.tobytes()}
    for blob, (name, data) in zip(blobs, files.items()):
        (tmp_path / blob).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / blob).write_bytes(data)
        (snapshot / name).symlink_to(f"../../{blob}")
    np.testing.assert_array_equal(first_array(snapshot / "m.onnx"), WEIGHT)


@pytest.mark.parametrize(
    "location, entries, cause",
    [
        ("../outside", {}, "relative path"),
        ("{}/outside", {}, "relative path"),
        ("link", {}, "leads out"),
        ("absent", {}, "'absent'.*No such file"),
        ("#0", {}, "No such file"),
        ("a\0b", {}, "null"),
        (".", {}, "directory"),
        ("pipe", {}, "not a regular file"),
        ("short", {"length": 2400}, "truncated"),
        ("short", {"offset": -4}, "takes bytes -4"),
        ("short", {"offset": "x"}, "'x'"),
        ("short", {}, "takes bytes 0 to 2,400 of 8"),
        ("short", {"length": 8}, "takes 2400 bytes, and it has 8"),
        ("a/../../outside", {}, "relative path"),
        ("pointer", {"length": 2400}, "Git LFS"),
    ],
)
def test_bad_external_data(tmp_path, location, entries, cause):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "outside").write_bytes(WEIGHT.tobytes())
    (folder / "link").symlink_to("../outside")
    (folder / "short").write_bytes(bytes(8))
    (folder / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    os.mkfifo(folder / "pipe")
    (folder / "m.onnx").write_bytes(external(location.format(tmp_path), **entries))
    with pytest.raises(ModelError, match=f"tensor 'w'.*{cause}"):
        first_array(folder / "m.onnx")


@pytest.mark.parametrize(
    "source, cause",
    [
        (b"", "is empty"),
        (b"\x08\x07", "has no graph"),
        (bytes(100), "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (holding(numpy_helper.from_array(WEIGHT)).SerializeToString()[:1000], "truncated"),
        (external("m.data"), "by its path"),
        (holding(TensorProto(data_type=1, dims=[1 << 40, 1 << 40])), "and it has 0"),
        (holding(TensorProto(data_type=1, dims=[-1], float_data=[1])), r"shape is \[-1\]"),
        (holding(TensorProto(data_type=1, dims=[1] * 17, float_data=[1])), "limit is 16"),
        (holding(TensorProto(data_type=99)), "unknown element type"),
        (holding(TensorProto(data_type=8, string_data=[b"\xff"])), "utf-8"),
        ("/no/such/model.onnx", "No such file"),
        (42, "found int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_models_name_their_cause(source, cause):
    with pytest.raises(ModelError, match=cause):
        first_array(source)


def test_mutated_models_are_read_as_protobuf_reads_them_or_refused():
    tensors = numpy_helper.from_array(WEIGHT[:9], "w"), helper.make_tensor("v", 1, [270], WEIGHT[:9])
    original, generator, read = holding(*tensors).SerializeToString(), random.Random(0), 0
    structure = [*range(40), *range(1090, 1140), *range(len(original) - 20, len(original))]
    for _ in range(2000):
        data = bytearray(original)
        for position in generator.sample(structure, generator.randint(1, 3)):
            data[position] = generator.randrange(256)
        try:
            source = read_model(data)
            arrays = [source.array(tensor) for tensor in source.proto.graph.initializer]
        except ModelError:
            continue
        expected = [numpy_helper.to_array(tensor) for tensor in onnx.load_from_string(bytes(data)).graph.initializer]
        assert [array.tobytes() for array in arrays] == [array.tobytes() for array in expected]
        read += 1
    assert read > 100
