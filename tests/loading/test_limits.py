import cProfile
import pstats

import numpy as np
import onnx
import pytest
from onnx import helper
from sketches import sketch
from support import single

import bbrt


def calling(callees):
    """A model that calls f0. Function number i calls those in `callees[i]`, one after another."""
    model = sketch("float[n] x", "y = local.f0(x)")
    model.opset_import.add(domain="local", version=1)
    for number, called in enumerate(callees):
        nodes = [helper.make_node(f"f{f}", [f"v{i}"], [f"v{i + 1}"], domain="local") for i, f in enumerate(called)]
        nodes.append(helper.make_node("Neg", [f"v{len(called)}"], ["y"]))
        model.functions.append(helper.make_function("local", f"f{number}", ["v0"], ["y"], nodes, model.opset_import))
    return model


def nested(depth):
    model = sketch("bool p", "y = Not(p)")
    graph = model.graph
    for level in range(depth):
        del graph.node[:]
        node = graph.node.add(op_type="If", input=["p"], output=[graph.output[0].name])
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.node.add(op_type="Not", input=["p"], output=[graph.output.add(name=f"y{level}").name])
    return model


def test_what_is_within_the_limits_runs():
    assert bbrt.compile(calling([[number + 1] for number in range(90)] + [[]]))([2]) == -2
    assert not bbrt.compile(nested(25))(True)
    assert bbrt.compile(sketch(f"float{[1] * 16} x", "y = Neg(x)"))(np.ones([1] * 16)) == -1


@pytest.mark.parametrize(
    "model, cause",
    [
        (calling([[0]]), "calls itself"),
        (calling([[number + 1] for number in range(200)] + [[]]), "nested over 100"),
        (calling([[number + 1] * 2 for number in range(60)] + [[]]), "expand to over"),
        (nested(33), "nested"),
        (nested(500), "nested"),
        (sketch(f"float{[1] * 17} x", "y = Neg(x)"), "16 axes"),
        (sketch("float[n] x", "y = Unsqueeze(x, axes)", {"axes": np.arange(16)}), "limit of 16"),
        (sketch(f"float[{2**31}] x", "y = Neg(x)"), "2147483647"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_past_them_is_refused(model, cause):
    with pytest.raises(bbrt.ModelError, match=cause):
        bbrt.compile(model)


def test_a_huge_constant_is_not_folded():
    body = "r = Range(zero, count, one) s = Mul(r, r) t = ReduceSum(s) y = Add(x, t)"
    model = bbrt.compile(sketch("int64[1] x", body, {"zero": 0, "count": 2**30, "one": 1}), max_memory=10**6)
    assert sum(constant.nbytes for constant in model.program.constants) < 1000
    with pytest.raises(bbrt.RunError, match="over the limit"):
        model([0])


def long_chain(nodes):
    return " ".join(f"v{i + 1} = Tanh(v{i})" for i in range(nodes))


def wide_fan_in(nodes):
    branches = " ".join(f"a{i} = LeakyRelu<alpha={i}.5>(v0)" for i in range(nodes))
    return f"{branches} y = Concat<axis=0>({', '.join(f'a{i}' for i in range(nodes))})"


def small_layers(nodes):
    return " ".join(
        f"a{i} = MatMul(v{i}, w) b{i} = Softmax(a{i}) v{i + 1} = Add(b{i}, v{i})" for i in range(nodes // 3)
    )


@pytest.mark.parametrize("body", [long_chain, wide_fan_in, small_layers])
def test_compiling_takes_work_in_proportion_to_the_graph(body):
    def calls_per_node(nodes):
        proto = sketch("float[n,4] v0", body(nodes), {"w": np.eye(4, dtype=np.float32)})
        with cProfile.Profile() as profile:
            bbrt.compile(proto)
        return pstats.Stats(profile).total_calls / nodes

    calls_per_node(3)  # imports the compiler
    assert calls_per_node(20_000) < 1.1 * calls_per_node(200)


def test_an_attribute_of_the_wrong_type_is_named():
    assert bbrt.compile(sketch("float[1] x", "y = LeakyRelu<alpha=2>(x)"))([-1]) == -2
    with pytest.raises(bbrt.ModelError, match="LeakyRelu 'y': attribute 'alpha' is STRING, not FLOAT"):
        bbrt.compile(sketch("float[1] x", 'y = LeakyRelu<alpha="2">(x)'))


def test_a_node_that_onnx_cannot_expand_is_named():
    model, _ = single("Pack", [np.zeros((2, 8), np.uint8)], opset=onnx.defs.onnx_opset_version(), axis=5, bits=4)
    with pytest.raises(bbrt.ModelError, match=r"Pack 'y0'.*axis"):
        bbrt.compile(model)
