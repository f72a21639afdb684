"""A node that starts again under the id of an earlier one."""

import numpy as np
import pytest
from role_programs import SECOND, a, b, of_kind, pair, parts_of, sent_by, summing_parts

import bbrt
from bbrt.roles.rounds import MAX_LIVES, MAX_STRAGGLERS, WINDOW


def asker(**options):
    return bbrt.Node(summing_parts()["a"], "a", {"b": ["b"]}, **options)


def test_every_life_is_heard_once_in_any_order():
    receiver = pair(summing_parts())[1]
    lives = [[sent_by(node, [[1, 1]]) for _ in range(WINDOW + 5)] for node in (asker(), asker(), asker(incarnation=3))]
    for data in [data for together in zip(*lives) for data in together] * 2:
        receiver.deliver("a", data)
    assert receiver.state["total"][0] == 3 * (WINDOW + 5)
    successor = pair(summing_parts())[1]
    successor.restore(receiver.snapshot())
    for messages in lives:
        successor.deliver("a", messages[-1])
    assert successor.poll(0) == []


def test_a_node_restored_from_an_old_snapshot_is_heard():
    sender, receiver = pair(summing_parts())
    snapshot = sender.snapshot()
    for _ in range(3):
        receiver.deliver("a", sent_by(sender, [[1, 1]]))
        (sender := asker()).restore(snapshot)
    assert receiver.state["total"][0] == 3


@pytest.mark.parametrize(("first", "second"), [(None, None), (0, 1), (0, None), (None, 0)])
def test_the_answer_to_a_predecessor_is_not_taken(first, second):
    receiver, successor = pair(summing_parts())[1], asker(incarnation=second)
    receiver.deliver("a", sent_by(asker(incarnation=first), [[1, 1]]))
    round = successor.invoke([[10, 10]])
    receiver.deliver("a", successor.poll(0)[0].data)
    for message in receiver.poll(0):
        successor.deliver("b", message.data)
    assert [(event.value[0], event.round) for event in successor.poll(0)] == [(11, round)]


def test_the_lives_that_are_remembered_are_bounded():
    receiver, sizes = pair(summing_parts())[1], []
    for _ in range(MAX_LIVES + 5):
        receiver.deliver("a", sent_by(asker(), [[1, 1]]))
        sizes.append(len(receiver.snapshot()))
    assert receiver.state["total"][0] == len(sizes)
    assert sizes[-1] == sizes[MAX_LIVES - 1]


class Ticks:
    """Two lives of a node whose timer sends the number of its life and its count."""

    def __init__(self):
        def program():
            with a:
                sent = bbrt.send("tick", bbrt.Slot("life", bbrt.i64[()])() + bbrt.interval(), to=b)
            with b:
                return sent + 0

        parts = parts_of(program)
        self.receiver, self.messages = bbrt.Node(parts["b"], "b", {"a": ["a"]}), {}
        for life in 100, 200:
            node = bbrt.Node(parts["a"], "a", {"b": ["b"]}, {"life": lambda life=life: life})
            node.poll(0)
            self.messages |= {life + tick: node.poll((tick + 1) * SECOND)[0].data for tick in range(10)}

    def heard(self, *numbers):
        for number in numbers:
            self.receiver.deliver("a", self.messages[number])
        return [event.value.item() for event in self.receiver.poll(0)]


def test_a_predecessors_late_ticks_are_stale():
    assert Ticks().heard(100, 105, 200, 106, 107, 201, 108, 109, 202) == [100, 105, 200, 201, 202]


def test_a_successor_that_is_mistaken_for_a_predecessor_is_soon_heard_again():
    assert Ticks().heard(200, 100, *range(201, 210), 101) == [200, 100, *range(201 + MAX_STRAGGLERS, 210)]


def test_a_predecessors_late_message_does_not_replace_its_successors_row():
    def program(x):
        with a:
            x = bbrt.send("x", x, to=b)
        with b:
            return bbrt.collect(x)

    parts = parts_of(program, bbrt.f32[()])
    old, other, server = bbrt.Simulation.of(parts, {"a": 2}).nodes.values()
    new = bbrt.Node(parts["a"], "a0", {"b": ["b"]})
    for node, number in (old, 1), (new, 2), (old, 3), (other, 4):
        server.deliver(node.id, sent_by(node, number))
    assert server.poll(0)[0].value.tolist() == [2, 4]


def test_a_simulation_seeds_identities():
    def snapshot(seed):
        simulation = bbrt.Simulation.of(summing_parts(), seed=seed)
        for _ in range(2):
            simulation.nodes["a"].invoke(np.ones((1, 2), "f"))
            assert of_kind(bbrt.Output, simulation.run(1))
            simulation.nodes["a"] = asker()
            simulation.run(1)
        return simulation.nodes["b"].snapshot()

    assert snapshot(1) == snapshot(1) != snapshot(2)


def test_a_restart_in_a_second_simulation_of_the_same_seed_is_heard():
    receiver = pair(summing_parts())[1]
    for total in 1, 2, 3:
        simulation = bbrt.Simulation([asker(), receiver])
        simulation.nodes["a"].invoke([[1, 1]])
        assert [output.value[0] for output in simulation.run(1)] == [total]
