import numpy as np
import pytest
from role_programs import SECOND, a, b, c, of_kind, pair, parts_of, sent_by, summing

import bbrt
from bbrt import f32


def outputs(simulation, seconds=0):
    events = simulation.run(seconds)
    assert not of_kind(bbrt.Failure, events)
    return [(event.node, event.name, event.value.tolist()) for event in events]


def test_each_role_gets_only_its_own_weights(tmp_path):
    first, second, shared = np.random.default_rng(0).normal(size=(3, 100)).astype("f")

    def program(x):
        both = bbrt.asarray(shared)
        with a:
            y = bbrt.send("y", x * first + both, to=b)
        with b:
            return y * second + both

    parts = parts_of(program, f32[100])
    for role, expected in {"a": [True, False, True], "b": [False, True, True]}.items():
        parts[role].save(tmp_path / role)
        assert [each.tobytes() in (tmp_path / role).read_bytes() for each in (first, second, shared)] == expected
    simulation = bbrt.Simulation.of(parts)
    simulation.nodes["a"].invoke(np.ones(100))
    np.testing.assert_allclose(outputs(simulation)[0][2], (first + shared) * second + shared, atol=1e-6)
    assert "Send 'y' to every 'b': float32[100]" in parts["a"].explain()
    assert "Recv 'y' from 'a': float32[100]" in parts["b"].explain()


def test_a_bundle_is_one_message_and_modules_may_send():
    @bbrt.module
    def share(x):
        return bbrt.send("bundle", {"x": x, "more": (x.astype(np.int8)[:1], x.sum() > 0)}, to=b)

    def program(x):
        with a:
            got = share(x)
        with b:
            return bbrt.cond(got["more"][1], lambda: got["x"] + got["more"][0], lambda: -got["x"])

    sender, receiver = pair(parts_of(program, f32["n"]))
    for x, expected in ([1, 2, 3], [2, 3, 4]), ([-1], [1]), ([], []):
        receiver.deliver("a", sent_by(sender, x))
        assert receiver.poll(0)[0].value.tolist() == expected


def test_a_condition_holds_a_message_back():
    def program(x):
        with a:
            return bbrt.send("x", x, to=b, when=x > 0)

    simulation = bbrt.Simulation.of(parts_of(program, f32[()]))
    for x in (-1, 2):
        simulation.nodes["a"].invoke(x)
    assert outputs(simulation) == [("b", "output", 2)]


def test_replies_find_the_asker_through_a_relay_and_a_collect():
    share = bbrt.Slot("share", returns=f32[()])

    def program(x):
        with a:
            x = bbrt.send("ask", x, to=b)
        with b:
            x = bbrt.send("scatter", x, to=c)
        with c:
            x = bbrt.send("gather", x * share(), to=b)
        with b:
            return bbrt.send("answer", bbrt.collect(x), to=a)

    bind = {"c": [{"share": lambda: 1.0}, {"share": lambda: 10.0}]}
    parts = parts_of(program, f32[()])
    simulation = bbrt.Simulation.of(parts, {"a": 3, "c": 2}, bind, delay=(0, 1), duplication=0.5)
    rounds = {(f"a{i}", simulation.nodes[f"a{i}"].invoke(x)): [x, 10 * x] for i in range(3) for x in (i + 1, i + 5)}
    events = simulation.run(10)
    assert len(events) == 6
    assert {(event.node, event.round): event.value.tolist() for event in events} == rounds


def test_peers_of_one_role_send_to_each_other():
    def program(x):
        with a:
            return bbrt.send("gossip", x, to=a)

    simulation = bbrt.Simulation.of(parts_of(program, f32[()]), {"a": 3})
    simulation.nodes["a1"].invoke(7)
    assert outputs(simulation) == [("a0", "output", 7), ("a2", "output", 7)]


def test_an_interval_is_one_second_by_default():
    def program():
        with a:
            return bbrt.interval()

    proto = bbrt.trace(program)
    assert not proto.graph.node[0].attribute
    node = bbrt.Node(bbrt.partition(proto)["a"], "a")
    assert (node.next_deadline(), node.poll(5), node.next_deadline()) == (0, [], SECOND + 5)
    assert node.poll(SECOND + 4) == []
    assert [event.value for now in (SECOND + 5, 9 * SECOND) for event in node.poll(now)] == [0, 1]
    assert node.next_deadline() == 9 * SECOND + 5


@pytest.mark.parametrize("seconds", [0, -1, 1e-12, float("nan"), float("inf"), "1", True])
def test_a_period_must_be_positive(seconds):
    def program():
        with a:
            return bbrt.interval(seconds)

    with pytest.raises(bbrt.TraceError, match="positive number of seconds"):
        bbrt.trace(program)


def test_slots_take_modules_models_and_functions():
    double = bbrt.module(lambda x: 2 * x)
    model = bbrt.trace(double, f32[2])

    def program(x):
        with a:
            return bbrt.Slot("f", returns=f32[2])(x)

    open_part = parts_of(program, f32[2])["a"]
    nodes = [bbrt.Node(open_part, "a", bind={"f": each}) for each in (double, model, bbrt.compile(model))]
    for node in [*nodes, bbrt.Node(parts_of(program, f32[2], bind={"f": double})["a"], "a")]:
        node.invoke([1, 2])
        assert node.poll(0)[0].value.tolist() == [2, 4]
    with pytest.raises(bbrt.InputError, match=r"has the slots \['f'\]"):
        bbrt.Node(open_part, "a")
    with pytest.raises(bbrt.ModelError, match="cannot hold a Python function"):
        parts_of(program, f32[2], bind={"f": abs})


def without_send(x):
    with a:
        y = x + 1
    with b:
        return y * 2


def hidden_in_a_module(x):
    with b:
        return bbrt.module(without_send)(x)


def sent_value_used_by_sender(x):
    with a:
        return bbrt.send("x", x, to=b) + 1


def state_of_another_role(x):
    with a:
        state = bbrt.State("s", np.float32(0))
    with b:
        state.set(x)


def mixed_triggers(x):
    with a:
        return x + bbrt.interval(2)


def two_messages(x):
    with a:
        first, second = bbrt.send("first", x, to=b), bbrt.send("second", x, to=b)
    with b:
        return first + second


def one_name_twice(x):
    with a:
        return bbrt.send("x", x, to=b), bbrt.send("x", x, to=c)


def send_in_a_branch(x):
    with a:
        return bbrt.cond(x > 0, lambda: bbrt.send("x", x, to=b), lambda: x)


def collect_of_a_computation(x):
    with a:
        x = bbrt.send("x", x, to=b)
    with b:
        return bbrt.collect(x + 1)


def state_of_another_type(x):
    with a:
        bbrt.State("s", np.zeros(3, "f")).set(x)


def text_in_a_message(x):
    with a:
        bbrt.send("x", (x, np.array(["text"])), to=b)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (without_send, "'Mul' in role 'b' uses the node 'Add', which is in role 'a'"),
        (hidden_in_a_module, "in role 'b' uses .* in role 'a'"),
        (sent_value_used_by_sender, "in role 'a' uses the message 'x', which is in role 'b'"),
        (state_of_another_role, "in role 'b' uses the state 's', which is in role 'a'"),
        (mixed_triggers, "two triggers, the invocation and the timer .* of 2 s"),
        (two_messages, "two triggers, the message 'first' and the message 'second'"),
        (one_name_twice, "two messages are named 'x'"),
        (send_in_a_branch, "cannot be used inside If"),
        (collect_of_a_computation, "collect takes what one send returned"),
        (state_of_another_type, "the state 's' must keep its type"),
        (text_in_a_message, "numbers and bools"),
        (lambda x: bbrt.send("x", x, to=b), "send belongs inside `with role:`"),
        (lambda x: x + 1, "the input 'x' belongs to no role"),
    ],
)
def test_mistakes_are_named(program, words):
    with pytest.raises(bbrt.ModelError, match=words):
        parts_of(program, f32[()])


def test_both_ends_types_are_checked():
    proto = bbrt.trace(summing, f32["n", 2])
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 3
    with pytest.raises(bbrt.ModelError, match=r"'b' expects float32\[\?, 2\] .* 'a' sends float32\[n, 3\]"):
        bbrt.partition(proto)


def test_compile_points_to_partition():
    with pytest.raises(bbrt.ModelError, match=r"bbrt\.partition"):
        bbrt.compile(bbrt.trace(summing, f32["n", 2]))
