"""Time a small message, count the copies of a large one, and simulate federated rounds with 100 and 1,000 clients."""

import argparse
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import bbrt
from bbrt import f32
from benchmarks.timing import seconds_per_call

MESSAGES = 5000
LARGE_ELEMENTS = 1 << 24
ROUNDS = 20

server, client = bbrt.Role("server"), bbrt.Role("client")


def pair(receive: Callable[[Any], Any], spec: Any) -> tuple[bbrt.Node, ...]:
    """A client that sends its input, and a server that applies `receive` to it."""

    def program(x: Any) -> Any:
        with client:
            x = bbrt.send("x", x, to=server)
        with server:
            return receive(x)

    nodes = bbrt.Simulation.of(bbrt.partition(bbrt.trace(program, spec))).nodes
    return nodes["client"], nodes["server"]


def message_from(sender: bbrt.Node, x: np.ndarray) -> bytes:
    sender.invoke(x)
    (message,) = sender.poll(0)
    assert isinstance(message, bbrt.Message)
    return message.data


def small_message(receive: Callable[[Any], Any], expected: type, repeats: int) -> float:
    """Seconds from `deliver` to the event."""
    (sender, receiver), x = pair(receive, f32[16]), np.ones(16, np.float32)

    def handle(data: bytes) -> None:
        receiver.deliver("client", data)
        assert type(receiver.poll(0)[0]) is expected

    batches = ([message_from(sender, x) for _ in range(MESSAGES)] for _ in range(repeats))
    return statistics.median(seconds_per_call(handle, batch) for batch in batches)


def large_message() -> None:
    (sender, receiver), x = pair(lambda x: x, f32["n"]), np.ones(LARGE_ELEMENTS, np.float32)

    def report(end: str, action: Callable[[], Any]) -> Any:
        tracemalloc.start()
        start, result = time.perf_counter(), action()
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{x.nbytes >> 20} MiB, {end}: {peak / x.nbytes:.2f} copies, {seconds * 1e3:.1f} ms")
        return result

    data = report("sender", lambda: message_from(sender, x))
    report("receiver", lambda: receiver.deliver("client", data))
    (output,) = receiver.poll(0)
    assert isinstance(output, bbrt.Output) and np.array_equal(output.value, x)


def averaging() -> None:
    with server:
        w = bbrt.State("w", np.zeros(16, np.float32))
        here = bbrt.send("model", w.get(after=bbrt.interval()), to=client)
    with client:
        update = bbrt.send("update", here + bbrt.Slot("data", returns=f32[16])(), to=server)
    with server:
        w.set(bbrt.collect(update).mean(axis=0))


def simulation_seconds(parts: dict[str, bbrt.Part], clients: int) -> float:
    """Making the nodes is included."""
    ones, start = np.ones(16, np.float32), time.perf_counter()
    simulation = bbrt.Simulation.of(parts, {"client": clients}, {"client": {"data": lambda: ones}}, delay=(0, 0.2))
    simulation.run(ROUNDS + 0.5)
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(simulation.nodes["server"].state["w"], ROUNDS, rtol=1e-4)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7, help="each time is the median of this many")
    repeats = parser.parse_args().repeats
    for name, receive, event in [
        ("an output", lambda x: x + 1, bbrt.Output),
        ("a reply", lambda x: bbrt.send("y", x + 1, to=client), bbrt.Message),
    ]:
        print(f"16 floats, from deliver to {name}: {small_message(receive, event, repeats) * 1e6:.2f} µs")
    large_message()
    parts = bbrt.partition(bbrt.trace(averaging))
    few, many = (statistics.median(simulation_seconds(parts, count) for _ in range(repeats)) for count in (100, 1000))
    print(f"{ROUNDS} rounds: 100 clients {few * 1e3:.0f} ms, 1,000 clients {many * 1e3:.0f} ms, {many / few:.1f} times")


if __name__ == "__main__":
    main()
