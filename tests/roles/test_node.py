import random
import struct
import tracemalloc

import numpy as np
import pytest
from role_programs import SECOND, a, b, of_kind, pair, parts_of, resealed, sent_by, summing, summing_parts

import bbrt
from bbrt import f32
from bbrt.roles.rounds import MAX_OPEN_ROUNDS, WINDOW


def changed(data, offset, format, value):
    data = bytearray(data)
    struct.pack_into(format, data, offset, value)
    return resealed(data)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "fewer than a header"),
        (lambda data: "text", "bytes-like"),
        (lambda data: b"\x80" + data[1:], "not a bbrt message"),
        (lambda data: changed(data, 4, "<I", 2), "format 2"),
        (lambda data: data[:-1], "checksum"),
        (lambda data: data[:56] + b"\1" + data[57:], "checksum"),
        (lambda data: resealed(data[:50]), "ends within the sizes"),
        (lambda data: resealed(data + bytes(8)), r"do not fit 'rows', which is float32\[\?, 2\], bool\[\]"),
        (lambda data: changed(data, 48, "<Q", 2**63), "do not fit"),
        (lambda data: changed(data, 26, "<H", 1), "receives no message number 1"),
        (lambda data: changed(data, 40, "<Q", 1), "did not start"),
        (lambda data: changed(data, 64, "B", 2), "neither 0 nor 1"),
        (lambda data: data + bytes(1000), "over max_message_bytes"),
        (lambda data: sent_by(pair(parts_of(summing, f32["m", 2]))[0], [[1, 2]]), "for the program"),
    ],
)
def test_a_bad_message_is_refused_and_changes_nothing(damage, words):
    sender, receiver = pair(summing_parts(), max_message_bytes=1000)
    data, before = sent_by(sender, [[1, 2]]), receiver.snapshot()
    receiver.deliver("a", damage(data))
    (failure,) = receiver.poll(0)
    with pytest.raises(bbrt.InputError, match=f"refused a message from 'a': .*{words}"):
        raise failure.error
    assert receiver.snapshot() == before
    receiver.deliver("a", data)
    assert receiver.state["total"].tolist() == [1, 2]


def test_an_unknown_peer_is_refused():
    sender, receiver = pair(summing_parts())
    receiver.deliver("stranger", sent_by(sender, [[1, 2]]))
    assert "no such peer" in str(receiver.poll(0)[0].error)
    assert receiver.state["total"].tolist() == [0, 0]


def test_fuzzed_messages_are_run_or_refused():
    generator, refused = random.Random(0), 0
    original = sent_by(pair(summing_parts())[0], [[1, 2], [3, 4]])
    for _ in range(5000):
        receiver, data = pair(summing_parts())[1], bytearray(original)
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(data))
            data[at : at + generator.choice([0, 1, 1, 1, 8])] = generator.randbytes(generator.choice([0, 1, 1, 1, 8]))
        is_resealed, before = generator.random() < 0.8, receiver.snapshot()
        receiver.deliver("a", resealed(data) if is_resealed else data)
        (event,) = receiver.poll(0)
        if isinstance(event, bbrt.Failure):
            refused += 1
            assert isinstance(event.error, bbrt.InputError)
            assert receiver.snapshot() == before
        else:
            assert is_resealed or data == original
    assert 2500 < refused < 4900


def test_duplicates_are_dropped_in_any_order():
    sender, receiver = pair(summing_parts())
    messages = [sent_by(sender, [[1, 1]]) for _ in range(WINDOW + 10)]
    early = messages[:20] * 2
    random.Random(0).shuffle(early)
    for data in early + messages + messages:
        receiver.deliver("a", data)
    assert len(receiver.poll(0)) == len(messages)
    assert receiver.state["total"].tolist() == [len(messages)] * 2


def test_a_restarted_peer_is_heard_under_a_higher_incarnation():
    receiver = pair(summing_parts())[1]
    for incarnation, total in (0, 1), (0, 1), (1, 2):
        sender = bbrt.Node(summing_parts()["a"], "a", {"b": ["b"]}, incarnation=incarnation)
        receiver.deliver("a", sent_by(sender, [[1, 1]]))
        assert receiver.state["total"][0] == total


def test_events_are_bounded():
    sender, receiver = pair(summing_parts(), max_events=3)
    messages = [sent_by(sender, [[1, 1]]) for _ in range(10)]
    for data in messages:
        receiver.deliver("a", data)
    *replies, failure = receiver.poll(0)
    assert len(replies) == 3
    assert "refused 7 messages" in str(failure.error)
    receiver.deliver("a", messages[5])
    assert receiver.state["total"][0] == 4
    sender = bbrt.Node(summing_parts()["a"], "a", {"b": ["b"]}, max_events=1)
    sender.invoke([[1, 1]])
    with pytest.raises(bbrt.RunError, match="poll it"):
        sender.invoke([[1, 1]])


def test_a_failed_trigger_keeps_and_sends_nothing():
    def program(x, index):
        with a:
            count = bbrt.State("count", {"calls": 0})
            count.set({"calls": count.get()["calls"] + 1})
            bbrt.send("first", index, to=b)
            bbrt.send("second", (x, x[index]), to=b)

    node = bbrt.Node(parts_of(program, f32["n"], bbrt.i64[()])["a"], "a", {"b": ["b"]}, max_message_bytes=200)
    for inputs, words in (([1], 5), "the invocation failed"), (([1] * 99, 0), "over max_message_bytes"):
        round = node.invoke(*inputs)
        (failure,) = node.poll(0)
        assert (words in str(failure.error), failure.round) == (True, round)
    assert node.state["count"] == {"calls": 0}
    node.invoke([1], 0)
    assert (len(node.poll(0)), node.state["count"]) == (2, {"calls": 1})


def test_state_is_read_in_program_order_and_is_not_shared_with_callers():
    def program(x):
        with a:
            state = bbrt.State("s", np.zeros(1, "f"))
            before = state.get()
            state.set(x, when=x[0] > 0)
            return {"before": before, "after": state.get()}

    def keeping(x):
        with a:
            bbrt.State("s", np.zeros(1, "f")).set(x)
            return {"x": x}

    node = bbrt.Node(parts_of(program, f32[1])["a"], "a")
    for x, expected in (3, [0, 3]), (-1, [3, 3]), (4, [3, 4]):
        node.invoke([x])
        assert [event.value[0] for event in node.poll(0)] == expected
    node, x = bbrt.Node(parts_of(keeping, f32[1])["a"], "a"), np.ones(1, "f")
    node.invoke(x)
    x[:] = node.poll(0)[0].value[:] = 9
    assert node.state["s"] == 1
    assert not node.state["s"].flags.writeable


def test_mistakes_of_the_host_raise():
    parts = summing_parts()
    sender, receiver = pair(parts)
    for mistake, words in [
        (lambda: sender.invoke(y=1), "unknown input 'y'"),
        (lambda: sender.invoke([[1, 2, 3]]), r"found shape \[1, 3\]"),
        (lambda: receiver.invoke(), "nothing to invoke"),
        (lambda: sender.poll(0.5), "now_ns"),
        (lambda: bbrt.Node(parts["a"], "a"), r"needs peers for the roles \['b'\]"),
        (lambda: bbrt.Node(parts["a"], "a", {"b": "name"}), "list of distinct strings"),
        (lambda: bbrt.Node(parts, "a"), "expected a part"),
        (lambda: bbrt.Simulation([sender, receiver], loss=20), "probability"),
        (lambda: bbrt.Simulation([sender, receiver], delay=(2, 1)), "delay"),
        (lambda: bbrt.Simulation([sender, pair(parts_of(summing, f32[1, 2]))[1]]), "different programs"),
        (lambda: bbrt.Simulation.of(parts, {"z": 2}), r"found \['z'\]"),
        (lambda: bbrt.Simulation.of(parts, {"a": 2}, {"a": [{}]}), "1 entries for 2 nodes"),
    ]:
        with pytest.raises(bbrt.InputError, match=words):
            mistake()
    assert sender.poll(0) == []


class Poll:
    """A server whose timer asks three clients for their numbers."""

    def __init__(self, **collecting):
        def program():
            with a:
                tick = bbrt.send("tick", bbrt.interval(), to=b)
            with b:
                answer = bbrt.send("answer", 10 * tick + bbrt.Slot("number", bbrt.i64[()])(), to=a)
            with a:
                return bbrt.collect(answer, **collecting)

        bind = {"b": [{"number": lambda number=number: number} for number in range(3)]}
        self.server, *self.clients = bbrt.Simulation.of(parts_of(program), {"b": 3}, bind).nodes.values()
        self.server.poll(0)

    def tick(self, second):
        self.asked = of_kind(bbrt.Message, self.server.poll(second * SECOND))
        for client, message in zip(self.clients, self.asked):
            client.deliver("a", message.data)
        return [(client.id, client.poll(0)[0].data) for client in self.clients]

    def stacks(self, answers, now=0):
        for answer in answers:
            self.server.deliver(*answer)
        return [event.value.tolist() for event in of_kind(bbrt.Output, self.server.poll(now))]


def test_collect_fires_at_n_with_one_row_for_each_sender():
    poll = Poll(n=2)
    first, second, third = poll.tick(1)
    assert poll.stacks([third, third]) == []
    assert poll.stacks([first]) == [[0, 2]]
    assert poll.stacks([second]) == []


def test_collect_fires_at_its_timeout_with_what_it_has():
    poll = Poll(timeout=0.5)
    answers = poll.tick(1)
    assert poll.server.next_deadline() == 3 * SECOND // 2
    assert poll.stacks(answers[1:2], now=3 * SECOND // 2 - 1) == []
    assert poll.stacks([], now=3 * SECOND // 2) == [[1]]
    assert poll.stacks(answers) == []
    poll.tick(2)
    assert poll.stacks([], now=5 * SECOND // 2) == []


def test_rounds_never_mix_and_a_finished_one_makes_earlier_ones_stale():
    poll = Poll(timeout=5)
    old, old_question, new = poll.tick(1), poll.asked[0].data, poll.tick(2)
    assert poll.stacks([*old[:2], *new[1:]]) == []
    assert poll.stacks([new[0], old[2]], now=20 * SECOND) == [[10, 11, 12]]
    late = bbrt.Node(poll.clients[0].part, "b0", {"a": ["a"]}, {"number": lambda: 0})
    for data in poll.asked[0].data, old_question:
        late.deliver("a", data)
    assert len(late.poll(0)) == 1


def test_open_rounds_are_bounded():
    poll = Poll(timeout=10**6)
    poll.stacks(poll.tick(1)[:1])
    fired = [poll.stacks([], now=(2 + tick) * SECOND) for tick in range(MAX_OPEN_ROUNDS)]
    assert fired == [[]] * (MAX_OPEN_ROUNDS - 1) + [[[0]]]
    with pytest.raises(bbrt.InputError, match="waits for 4 senders with no timeout"):
        Poll(n=4)


def test_collect_of_unasked_messages_takes_the_newest_of_each_sender():
    def program(x):
        with a:
            x = bbrt.send("x", x, to=b)
        with b:
            return bbrt.collect(x)

    first, second, server = bbrt.Simulation.of(parts_of(program, f32["n"]), {"a": 2}).nodes.values()
    old, new = sent_by(first, [1]), bytearray(sent_by(first, [2]))
    server.deliver("a0", new)
    new[:] = bytes(len(new))  # the transport reuses its buffer
    server.deliver("a0", old)
    server.deliver("a1", sent_by(second, [3, 3]))
    server.deliver("a1", sent_by(second, [4]))
    failure, output = server.poll(0)
    assert "cannot stack" in str(failure.error)
    assert output.value.tolist() == [[2], [4]]


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("receive", "copies"),
    [(np.max, 0), (lambda x: x, 1), (lambda x: bbrt.collect(x).max(), 1)],
    ids=["used", "returned", "collected"],
)
def test_a_large_tensor_is_copied_at_most_once_at_each_end(receive, copies):
    def program(x):
        with a:
            _, x = bbrt.send("x", (np.int8(1), x), to=b)
        with b:
            return receive(x)

    x, parts = np.ones(1 << 21, "f"), parts_of(program, f32["n"])
    sender, receiver = bbrt.Node(parts["a"], "a", {"b": ["b", "other"]}), pair(parts)[1]
    assert round(peak_bytes(lambda: sender.invoke(x)) / x.nbytes, 1) == 1
    data = sender.poll(0)[0].data
    assert round(peak_bytes(lambda: receiver.deliver("a", data)) / x.nbytes, 1) == copies
    assert receiver.poll(0)[0].value.max() == 1
    # tracemalloc does not see a model's arena.
    assert sum(model.scratch_bytes for part in parts.values() for model in part.models.values()) < x.nbytes / 10
