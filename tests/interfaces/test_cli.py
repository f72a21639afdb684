import io
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import normal, parse, with_constants

import bbrt
from bbrt.cli import COMMANDS, main

X, WEIGHTS = normal(3, 4), normal(4, 5)
ODD_NAME = 'a"]; b -> c \\N &amp; \x1b[2J\nfake'


@pytest.fixture(autouse=True)
def files(own_folder):
    text = "(float[n, 4] x, float[n, 5] b) => (float[n, 5] y) { p = MatMul(x, w) y = Add(p, b) }"
    onnx.save(with_constants(parse(text), w=WEIGHTS), "net.onnx")
    np.save("x.npy", X)
    np.save("b.npy", np.ones((3, 5), np.float32))


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        try:
            found = main(line.split())
        except SystemExit as error:
            found = error.code
        output, errors = capsys.readouterr()
        assert found == status, errors
        return errors if status else output

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_help_gives_an_example(command, name):
    assert f"bbrt {name} net." in command(f"{name} --help")
    assert name in command("--help")


def test_compile_then_run(command):
    assert "wrote net.bbrt" in command("compile net.onnx --shape x=rows,4")
    assert bbrt.load("net.bbrt").inputs[0].shape == ("rows", 4)
    np.savez("both.npz", x=X, b=np.load("b.npy"))
    for inputs in ("x=x.npy b=b.npy", "x.npy b.npy", "b.npy x=x.npy", "both.npz"):
        assert command(f"run net.bbrt {inputs} -o out.npz") == "y: float32[3, 5]\n"
        np.testing.assert_allclose(np.load("out.npz")["y"], X @ WEIGHTS + 1, atol=1e-5)
    command("run net.onnx -o y.npy both.npz --threads 1")
    np.testing.assert_array_equal(np.load("y.npy"), bbrt.load("net.onnx")(X, np.load("b.npy")))
    assert str(np.load("y.npy")) in command("run net.onnx both.npz")


def test_every_kind_of_output_loads_without_pickle(command):
    text = """(float[3, 4] x, string[1] s) => (file, items, half) {
        file = Identity(s)
        items = SequenceConstruct(x, x)
        half = Cast<to = 16>(x)
    }"""
    onnx.save(parse(text), "kinds.onnx")
    np.save("s.npy", ["é"])
    command("run kinds.onnx x.npy s.npy -o out.npz")
    results = dict(np.load("out.npz"))
    assert list(results) == ["file", "items.0", "items.1", "half"]
    assert results["file"].tolist() == ["é"] and results["half"].dtype == np.float32


def test_inspect(command):
    assert "dense.product" in command("inspect net.onnx")
    summary = json.loads(command("inspect net.onnx --json"))
    assert summary["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["n", 5]}]
    product = 2 + [instruction["kernel"] for instruction in summary["instructions"]].index("dense.product")
    edges = re.findall(r"^  (\d+) -> (\d+);", command("inspect net.onnx --dot"), re.MULTILINE)
    assert [tuple(map(int, edge)) for edge in edges] == [(0, product), (1, product), (product, product + 1)]


def test_names_stay_text(command):
    model = parse("(float[n] x) => (float[n] y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = model.graph.node[0].name = ODD_NAME
    model.graph.output[0].name = model.graph.node[0].output[0] = ODD_NAME
    onnx.helper.set_model_props(model, {ODD_NAME: ODD_NAME})
    onnx.save(model, "odd.onnx")
    np.save("v.npy", X[0])
    model.graph.node[0].op_type = ODD_NAME
    onnx.save(model, "unknown.onnx")
    lines = [
        "inspect odd.onnx",
        "inspect odd.onnx --dot",
        "run odd.onnx v.npy",
        "bench odd.onnx --seconds .01 --profile",
    ]
    for output in [*map(command, lines), command("check unknown.onnx", 1)]:
        assert "\x1b" not in output and "\nfake" not in output
    assert json.loads(command("inspect odd.onnx --json"))["outputs"][0]["name"] == ODD_NAME
    for line in command("inspect odd.onnx --dot").splitlines()[1:-1]:
        assert re.fullmatch(r'  \d+ (-> \d+|\[shape=\w+, label="([^"\\]|\\\\|\\n)*"\]);', line)


def test_bench(command):
    line = "bench net.onnx --shape x=7,4 --seconds .01 --threads 1 --against onnxruntime --profile --trace trace.json"
    report = json.loads(command(f"{line} --json"))
    assert report["inputs"] == {"x": [7, 4], "b": [7, 5]} and report["threads"] == 1
    assert report["differences"]["y"] < 1e-5
    for times in report["microseconds"].values():
        assert 0 < times["min"] <= times["p50"] <= times["p99"] <= times["max"] and times["calls"] >= 5
    assert "dense.product" in [kernel["name"] for kernel in report["kernels"]]
    assert "dense.product" in [event["name"] for event in json.loads(Path("trace.json").read_text())]
    assert all(word in command(line) for word in ("p99", "the speed of onnxruntime", "GFLOP/s"))
    assert "'b': [3, 5]" in command("bench net.onnx --input x=x.npy --seconds .01")


def test_bench_without_onnxruntime(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in command("bench net.onnx --against onnxruntime", 1)


def test_check(command):
    assert "ok" in command("check net.onnx")
    onnx.save(parse("(float[2] x) => (y) { a = First(x) b = Relu<odd = 1>(a) y = Second(b) }"), "bad.onnx")
    assert all(name in command("check bad.onnx", 1) for name in ("First", "Second", "'odd'"))
    onnx.save(parse("(float[] x) => (y) { y = Det(x) }"), "open.onnx")
    assert "not known until it runs" in command("check open.onnx")
    assert "--shape" in command("bench open.onnx", 1)
    assert "Det 'y' runs in Python" in command("check open.onnx --shape x=2,2")


def test_check_verifies_weights(command):
    onnx.save(with_constants(parse("(float[n, 600] x) => (y) { y = MatMul(x, w) }"), w=normal(600, 600)), "big.onnx")
    command("compile big.onnx")
    assert "checksums match" in command("check big.bbrt")
    data = bytearray(Path("big.bbrt").read_bytes())
    data[len(data) // 2] ^= 1
    Path("damaged.bbrt").write_bytes(data)
    assert "checksum" in command("check damaged.bbrt", 1)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("compile net.onnx --shape x=1,-2", 2, "such as x=1,3,h,w"),
        ("compile net.onnx extra", 2, "unrecognized"),
        ("bench net.onnx --threads 0", 2, "above 0"),
        ("bench net.onnx --seconds nan", 2, "above 0"),
        ("compile absent.onnx", 1, "absent.onnx"),
        ("compile x.npy", 1, "cannot be read as ONNX"),
        ("compile net.onnx --shape q=1", 1, "'q'"),
        ("compile net.onnx -o net.onnx", 1, "would replace the model"),
        ("compile net.onnx -o absent/net.bbrt", 1, "cannot write"),
        ("run net.onnx x.npy", 1, "missing input 'b'"),
        ("run net.onnx b.npy x.npy", 1, "found shape [3, 5]"),
        ("run net.onnx x.npy b.npy b.npy", 1, "3 inputs were given"),
        ("run net.onnx x=x.npy x=x.npy", 1, "given twice"),
        ("run net.onnx x=absent.npy", 1, "absent.npy"),
        ("run net.onnx x=net.onnx", 1, "not a whole .npy"),
        ("bench net.onnx --shape q=1", 1, "--shape names 'q'"),
        ("bench net.onnx --shape x=1,9", 1, "see --shape"),
        ("bench net.onnx --shape x=99999999999,99999999999", 1, "cannot be generated"),
    ],
)
def test_mistakes(command, line, status, message):
    assert message in command(line, status)


def test_as_a_module_into_a_closed_pipe():
    bbrt.compile("net.onnx").save("net.bbrt")
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONPATH": str(Path(bbrt.__file__).parents[1])}
    line = [sys.executable, "-m", "bbrt", "inspect", "net.bbrt"]
    finished = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert finished.returncode == 141 and b"Error" not in finished.stderr


def test_paths_and_names_may_hold_equals_signs(command):
    for folder in "lr=0.1", "b=x":
        os.mkdir(folder)
        np.save(f"{folder}/x.npy", X)
    np.savez("day=1.npz", x=X)
    for given in "lr=0.1/x.npy", "x=lr=0.1/x.npy", "b=x/x.npy", "day=1.npz":
        command(f"run net.onnx {given} b.npy -o y=1.npy")
        np.testing.assert_allclose(np.load("y=1.npy"), X @ WEIGHTS + 1, atol=1e-5)
    onnx.save(parse('(float[3, 4] "a=b") => (y) { y = Neg("a=b") }'), "named.onnx")
    command("bench named.onnx --input a=b=lr=0.1/x.npy --seconds 0.01")
    assert "'lr=0.2/x.npy'" in command("run net.onnx lr=0.2/x.npy", 1)


def test_output_names_are_not_paths_and_come_back_as_inputs(command):
    names = ["../../x", "/etc/x", "..\\x", "a\0b", "a\0c", "%2Fetc%2Fx", "y:0"]
    onnx.save(bbrt.trace(lambda input: {name: input + step for step, name in enumerate(names)}, X), "front.onnx")
    command("run front.onnx x.npy -o out.npz")
    stored = ["..%2F..%2Fx", "%2Fetc%2Fx", "..%5Cx", "a%00b", "a%00c", "%252Fetc%252Fx", "y:0"]
    assert zipfile.ZipFile("out.npz").namelist() == [f"{name}.npy" for name in stored]
    onnx.save(bbrt.trace(lambda **named: np.stack([*named.values()]), **dict.fromkeys(names, X)), "back.onnx")
    command("run back.onnx out.npz -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), [X + step for step in range(len(names))])


def test_an_output_is_not_overwritten_by_an_item(command):
    onnx.save(parse('(float[3, 4] x) => (y, "y.0") { y = SequenceConstruct(x) "y.0" = Neg(x) }'), "clash.onnx")
    assert "both be stored as 'y.0'" in command("run clash.onnx x.npy -o out.npz", 1)


@pytest.mark.parametrize(
    "line", ["compile", "check", "run x.npy", "inspect", "inspect --dot", "bench --profile --seconds 0.01"]
)
def test_every_command_works_on_an_ascii_terminal(line, monkeypatch):
    onnx.save(bbrt.trace(lambda x: {"é": -x}, X), "é.onnx")
    monkeypatch.setattr(sys, "stdout", screen := io.TextIOWrapper(io.BytesIO(), "ascii"))
    name, *options = line.split()
    assert main([name, "é.onnx", *options]) == 0
    expected = {"inspect --dot": b"&#233;", "bench --profile --seconds 0.01": b"microseconds"}.get(line, b"\\xe9")
    assert expected in screen.buffer.getvalue()
