import onnx
import pytest
from support import assert_close, check, kernels_of, normal, parse, with_constants

import bbrt
from bbrt.compiler import prepare
from bbrt.compiler.frontend.passes.expand import expand
from bbrt.compiler.frontend.reading import read_model
from bbrt.compiler.ir.building import Compilation, building

HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
FUNCTION = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def test_functions_are_inlined_with_their_attributes():
    model = onnx.parser.parse_model(f"""{HEADER} main (float[n] x) => (float[n] y) {{ y = local.Outer<slope=0.5>(x) }}
        {FUNCTION} Outer <slope> (a) => (b) {{ t = local.Inner<alpha: float = @slope>(a) b = local.Inner(t) }}
        {FUNCTION} Inner <alpha: float = 0.25> (a) => (b) {{ b = LeakyRelu<alpha: float = @alpha>(a) }}""")
    x = normal(9)
    check(model, {"x": x}, expected=[x.clip(min=0) + x.clip(max=0) / 8])


def test_recursive_and_exploding_functions_are_refused():
    main = f"{HEADER} main (float[n] x) => (y) {{ y = local.F0(x) }}"
    with pytest.raises(bbrt.ModelError, match="calls itself"):
        bbrt.compile(onnx.parser.parse_model(f"{main} {FUNCTION} F0 (a) => (b) {{ b = local.F0(a) }}"))
    levels = [f"{FUNCTION} F{i} (a) => (b) {{ t = local.F{i + 1}(a) b = local.F{i + 1}(t) }}" for i in range(60)]
    with pytest.raises(bbrt.ModelError, match="expand to over"):
        bbrt.compile(onnx.parser.parse_model(" ".join([main, *levels])))


def test_expanding_twice_changes_nothing():
    with building(Compilation()):
        graph = prepare(read_model(parse("(float[1,n] x) => (y) { t = Squeeze<axes=[0]>(x) y = Elu(t) }", opset=11)))
        once = repr(graph)
        expand(graph)
    assert repr(graph) == once
    assert len(graph.nodes[0].inputs) == 2 and graph.nodes[1].attributes == {"alpha": 1.0}


def test_captures_become_parameters_at_every_depth():
    model = parse("""(bool c, float[n] x) => (y) {
        y = If(c) <then_branch = a () => (r) {
            r = If(c) <then_branch = b () => (s) { s = Neg(x) }, else_branch = d () => (t) { t = Abs(x) }>
        }, else_branch = e () => (u) { u = Relu(x) }>
    }""")
    with building(Compilation()):
        graphs = list(prepare(read_model(model)).graphs())
    for graph in graphs:
        own = {*graph.inputs, *(inner for _, inner in graph.captures), *(node.output for node in graph.nodes)}
        assert all(value in own for node in graph.nodes for value in node.reads)


def test_nodes_out_of_order_are_sorted_and_cycles_refused():
    x = normal(4)
    check(parse("(float[n] x) => (y) { y = Neg(t) t = Abs(x) }"), {"x": x}, expected=[-abs(x)])
    with pytest.raises(bbrt.ModelError, match="depends on its own output"):
        bbrt.compile(parse("(float[n] x) => (y) { y = Neg(t) t = Add(x, y) }"))


def test_common_dead_and_constant_nodes_leave_nothing():
    model = parse("""(float[n,4] x) => (y) <float[4] c = {1,2,3,4}> {
        unused = ReduceMax(x) k = Softmax(c) a = Softmax(x) b = Softmax(x) s = Add(a, b) y = Mul(s, k)
    }""")
    assert len(kernels_of(check(model, {"x": normal(3, 4)}))) <= 2


def test_dead_values_give_up_their_memory():
    layers = " ".join(f"t{i + 1} = MatMul(t{i}, w)" for i in range(20))
    model = bbrt.compile(parse(f"(float[n,2] t0) => (t20) <float[2,2] w = {{0,1,1,0}}> {{ {layers} }}"))
    x = normal(100_000, 2)
    model(x)
    assert model.scratch_bytes <= 2.01 * x.nbytes


def test_weights_listed_as_inputs_are_constants_until_fed(tmp_path):
    x, w, b = normal(3, 40), normal(40, 40), normal(40)
    graph = parse("(float[n,40] x, float[40,40] w, float[40] b) => (y) { t = MatMul(x, w) y = Add(t, b) }")
    bbrt.compile(with_constants(graph, w=w, b=b)).save(tmp_path / "model.bbrt")
    model = bbrt.load(tmp_path / "model.bbrt")
    assert kernels_of(model) == ["dense.product"] and [port.name for port in model.inputs] == ["x"]
    assert_close(model(x, w=2 * w), x @ (2 * w) + b)
    assert_close(model.run({"x": x, "b": -b})["y"], x @ w - b)
    assert_close(model(x), x @ w + b)
