"""Models in which only a run can tell a rank or a size. tests/cases has more of them."""

import itertools
import pickle
import threading

import numpy as np
import onnx
import pytest
from onnx_cases import assert_matches
from processes import run_python
from support import assert_close, check, normal, parse, peer, with_constants

import bbrt
from bbrt.compiler.frontend.lower import Lowering
from bbrt.compiler.pieces import Pieces

SQUEEZED = "(float[n,300,2,2] x) => (y) { p = GlobalAveragePool(x)\n s = Squeeze(p)\n y = MatMul(s, w) }"


@pytest.fixture
def squeezed():
    return with_constants(parse(SQUEEZED), w=normal(300, 40))


@pytest.fixture
def compiles(monkeypatch):
    """The position at which each compiled piece starts."""
    starts, compile = [], Pieces.compile
    monkeypatch.setattr(Pieces, "compile", lambda *given: starts.append(given[2]) or compile(*given))
    return starts


def test_the_usual_case_compiles_nothing_and_the_other_compiles_once(squeezed, compiles):
    model = bbrt.compile(squeezed)
    for batch, count in [(3, 0), (1, 1), (2, 1), (1, 1)]:
        feed = {"x": normal(batch, 300, 2, 2)}
        assert_close(model.run(feed)["y"], *peer(squeezed, feed))
        assert len(compiles) == count


def test_a_piece_shares_the_weights(squeezed):
    model = bbrt.compile(squeezed)
    model(normal(1, 300, 2, 2))
    [piece] = model.piecewise.executors
    largest = [max(each.program.constants, key=lambda array: array.nbytes) for each in (model, piece)]
    assert np.shares_memory(*largest)


def test_it_survives_saving_pickling_and_the_cache(squeezed, tmp_path):
    feed = {"x": normal(1, 300, 2, 2)}
    onnx.save(squeezed, tmp_path / "m.onnx")
    first = bbrt.load(tmp_path / "m.onnx")
    first.run(feed)
    first.save(tmp_path / "m.bbrt")
    for model in (bbrt.load(tmp_path / "m.bbrt"), bbrt.load(tmp_path / "m.onnx"), pickle.loads(pickle.dumps(first))):
        assert_close(model.run(feed)["y"], *peer(squeezed, feed))


def test_without_the_compiler_only_the_unusual_case_fails(squeezed, tmp_path):
    bbrt.compile(squeezed).save(tmp_path / "m.bbrt")
    printed = run_python(
        """
        import sys, numpy, bbrt
        sys.modules["google"] = sys.modules["onnx"] = None
        model = bbrt.load(sys.argv[1])
        print(model(numpy.ones((2, 300, 2, 2), "f")).shape)
        try:
            model(numpy.ones((1, 300, 2, 2), "f"))
        except bbrt.ModelError as error:
            print(error)
        """,
        tmp_path / "m.bbrt",
    )
    assert printed.startswith("(2, 40)\nfor inputs like these the model is compiled as it runs, which needs")


def test_out_profile_explain_and_trim(squeezed):
    model, feed, target = bbrt.compile(squeezed), {"x": normal(1, 300, 2, 2)}, np.zeros(40, np.float32)
    assert model.run(feed, out={"y": target})["y"] is target
    assert_close(target, *peer(squeezed, feed))
    with pytest.raises(bbrt.InputError, match=r"out\['y'\] must be .*float32\[40\]"):
        model.run(feed, out={"y": np.zeros((1, 40), np.float32)})
    assert sum(timing.flops for timing in model.profile(feed).kernels) >= 2 * 300 * 40
    assert model.explain().count("weights:") == 2 and model.scratch_bytes
    model.trim()
    assert not model.scratch_bytes


def test_many_callers(squeezed):
    model, wrong = bbrt.compile(squeezed), []

    def call(batch):
        x = normal(batch, 300, 2, 2)
        expected = x.mean((2, 3)).squeeze() @ normal(300, 40)
        wrong.extend(batch for _ in range(20) if not np.allclose(model(x), expected, atol=1e-4))

    threads = [threading.Thread(target=call, args=(1 + number % 2,)) for number in range(6)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert not wrong


def test_axes_of_one_name():
    proto = parse("(float[n,4] a, float[n,4] b) => (y) { y = Add(a, b) }")
    model = check(proto, *({"a": normal(i, 4), "b": normal(j, 4, seed=1)} for i, j in [(3, 3), (1, 3), (3, 1), (1, 0)]))
    with pytest.raises(bbrt.InputError, match="must be equal, or one of them 1, but are 2 and 3"):
        model(normal(2, 4), normal(3, 4))
    named = bbrt.compile(proto, shapes={"a": ("n", 4), "b": ("n", 4)})
    with pytest.raises(bbrt.InputError, match="sizes of one name must be equal"):
        named(normal(1, 4), normal(3, 4))


def test_a_stream_goes_on_through_a_failed_guard():
    model = bbrt.compile(
        parse("""(float[n,t] past, float[n,1] a, float[n,1] b) => (present, y) {
            new = Add(a, b)
            present = Concat<axis=1>(past, new)
            y = ReduceSum<keepdims=0>(present)
        }""")
    )
    stream = model.stream({"present": "past"}, {"past": np.zeros((2, 0), np.float32)})
    totals = [stream.run({"a": np.ones((2, 1)), "b": np.ones((rows, 1))})["y"] for rows in (2, 1, 2, 1)]
    assert totals == [4, 8, 12, 16]


def chosen_ranks(count):
    arms = """<then_branch = a () => (p{0}) {{ p{0} = Unsqueeze(x, zero) }},
               else_branch = b () => (q{0}) {{ q{0} = Neg(x) }}>"""
    ifs = "\n".join(f"t{n} = If(c{n}) {arms.format(n)}" for n in range(count))
    inputs, terms = (", ".join(form.format(n) for n in range(count)) for form in ("bool c{}", "t{}"))
    return parse(f"(float[k] x, {inputs}) => (y) <int64[1] zero = {{0}}> {{ {ifs}\n y = Sum({terms}) }}")


def test_ranks_chosen_by_data_do_not_multiply_the_pieces(compiles):
    proto, random = chosen_ranks(12), np.random.default_rng(0)
    model = bbrt.compile(proto)
    for _ in range(10):
        feed = {"x": normal(3)} | {f"c{n}": np.array(random.random() < 0.3) for n in range(12)}
        assert_close(model.run(feed)["y"], *peer(proto, feed))
    assert len(compiles) <= 12 * 3 + 10  # each If and its arms, and the Sum for each pattern


def test_a_guess_that_is_checked_late_fails_nothing_sooner():
    """Taken for a vector, `s` could only meet `b` of its own length or 1, and `b` would have to suit `w` as a row."""
    proto = with_constants(
        parse("""(float[n] x, float[m] b) => (y) {
            i = NonZero(x)
            f = Cast<to=1>(i)
            s = Squeeze(f)
            r = Shape(s)
            k = Size(r)
            u = Unsqueeze(k, zero)
            o = Slice(w, u, end)
            y = Add(o, b)
        }"""),
        zero=[0],
        end=[3],
        w=normal(3),
    )
    check(proto, {"x": np.float32([1, 1]), "b": normal(2)}, {"x": np.float32([0, 1]), "b": normal(3)})


@pytest.mark.parametrize("hits", [0, 1, 2])
def test_squeezing_what_data_selects_inside_a_scan(hits):
    proto = parse("""(float[t,3] x, float h) => (last, y) {
        last, y = Scan<num_scan_inputs=1, scan_input_directions=[1], body = b (float s, float[3] row) => (t, float o) {
            i = NonZero(row)
            q = Squeeze(i)
            g = Gather(row, q)
            o = ReduceSum<keepdims=0>(g)
            t = Sub(o, s)
        }>(h, x)
    }""")
    x = np.float32([[1, 2, 3], [4, 0, 0], [0, 5, 6]])
    x[0, hits:] = 0
    sums = x.sum(1)[::-1]
    check(proto, {"x": x, "h": np.float32(1)}, expected=[sums[2] - sums[1] + sums[0] - 1, sums])


def test_mapping_tensors_of_different_ranks():
    proto = parse("""(seq(float[]) s, float k) => (y) {
        y = SequenceMap<body = b (float[] item, float by) => (float[] o) { t = Transpose(item)\n o = Mul(t, by) }>(s, k)
    }""")
    items = [normal(2, 3), normal(4), normal()]
    assert_matches(bbrt.compile(proto)(items, 2), [np.asarray(2 * item.T) for item in items])


def test_an_endless_interpreted_loop_can_be_stopped():
    model = bbrt.compile(
        parse("""(float[n] x) => (y) <int64[1] zero = {0}> {
            y = Loop("", "", x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
                d = Identity(c)
                r = Shape(v)
                k = Size(r)
                e = Cast<to=9>(k)
                w = If(e) <then_branch = t () => (p) { p = ReduceSum<keepdims=0>(v) },
                           else_branch = f () => (q) { q = Unsqueeze(v, zero) }>
            }>
        }""")
    )
    with pytest.raises(bbrt.Timeout):
        model.run({"x": normal(2)}, timeout=0.2)


def test_a_kernel_of_open_size_keeps_a_bounded_number_of_pieces(monkeypatch):
    monkeypatch.setattr("bbrt.loading.piecewise.MAX_VERSIONS", 3)
    proto = parse("(float[1,1,n] x, float[1,1,k] w) => (y) { y = Conv(x, w) }")
    model = check(proto, *({"x": normal(1, 1, 9), "w": normal(1, 1, size)} for size in (1, 2, 3, 4, 5, 1)))
    assert len(model.piecewise.executors) == 3


def test_optional_inputs_reach_the_pieces():
    text = "(float[] x, float[{0}] w) => (y) {{ y = Add(x, w) }}"
    for size in (2, 2000):  # the larger is compiled as a constant until it is fed
        model = bbrt.compile(with_constants(parse(text.format(size)), w=np.ones(size, np.float32)))
        for fed, total in [({}, 4), ({"w": np.zeros(size)}, 3), ({}, 4)]:
            assert model.run({"x": [[3]], **fed})["y"].tolist() == [[total] * size]


def test_outputs_belong_to_the_caller():
    model = bbrt.compile(parse("(float[] x) => (x, y, z) <float[2] z = {1, 2}> { y = Identity(x) }"))
    x = normal(2)
    results = [*model(x), *model(x)]
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([x, *results], 2))


def test_formulas_have_no_limit():
    layers = "\n".join(
        f"c{n} = Conv(h{n}, w)\n s{n} = Shape<start=2>(c{n})\n n{n} = Neg(s{n})\n g{n} = Slice(h{n}, n{n}, end, axis)\n"
        f"h{n + 1} = Add(c{n}, g{n})"
        for n in range(100)
    )
    deep = with_constants(parse(f"(float[1,1,t] h0) => (h100) {{ {layers} }}"), end=[2**63 - 1], axis=[2])
    assert not check(with_constants(deep, w=0.1 * normal(1, 1, 2)), {"h0": normal(1, 1, 120)}).piecewise
    names = [f"x{n}" for n in range(600)]
    wide = parse(
        f"({', '.join(f'float[?] {name}' for name in names)}) => (y) {{ y = Concat<axis=0>({', '.join(names)}) }}"
    )
    assert not check(wide, {name: normal(n % 4, seed=n) for n, name in enumerate(names)}).piecewise


def test_nested_growing_loops_compile_in_polynomial_time(monkeypatch):
    body = "o0 = Concat<axis=0>(v0, x)"
    for n in range(1, 11):
        body = f"""o{n} = Loop(one, "", x) <body = b (int64 i{n}, bool c{n}, float[?] v{n - 1}) => (d{n}, g{n}) {{
            d{n} = Identity(c{n})\n {body}\n g{n} = Concat<axis=0>(v{n - 1}, o{n - 1}) }}>"""
    lowered, lower_node = [], Lowering.lower_node
    monkeypatch.setattr(Lowering, "lower_node", lambda self, node: lowered.append(node) or lower_node(self, node))
    model = bbrt.compile(parse(f"(float[2] x) => (o10) <int64 one = {{1}}> {{ {body} }}"))
    assert model([1, 2]).tolist() == [1, 2] * 12 and len(lowered) < 400  # doubling would give over 4,000


@pytest.mark.parametrize(
    "text",
    ["y = Neg(x)", "y = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>"],
)
def test_a_bug_in_the_compiler_is_reported_as_one(text, monkeypatch):
    lower_node = Lowering.lower_node
    monkeypatch.setattr(
        Lowering, "lower_node", lambda self, node: [][0] if node.op.name == "Neg" else lower_node(self, node)
    )
    with pytest.raises(bbrt.InternalError, match=r"Neg .* raised IndexError.* a bug in bbrt") as caught:
        bbrt.compile(parse(f"(float[2] x, bool c) => (y) {{ {text} }}"))
    assert not isinstance(caught.value, bbrt.ModelError)
