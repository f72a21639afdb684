"""Hosts a program's nodes in one process, on a virtual clock and an unreliable network."""

from __future__ import annotations

import functools
import heapq
import itertools
import logging
import random
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from bbrt.errors import InputError
from bbrt.roles.clock import SECOND, nanoseconds
from bbrt.roles.events import Failure, Message, Output
from bbrt.roles.node import Node
from bbrt.roles.roster import require_one_program, roster
from bbrt.roles.rounds import Identity
from bbrt.runtime.options import whole_number


def _chance(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} is a probability from 0 to 1; found {value!r}")
    return float(value)


class Simulation:
    """Each message is lost or arrives twice with these probabilities, after `delay` seconds or a (least, most) of them.

    The same seed gives the same run. A node that is taken out of `nodes` is dead: what is sent to it is lost.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        *,
        loss: float = 0,
        duplication: float = 0,
        delay: float | tuple[float, float] = 0,
        seed: int = 0,
    ) -> None:
        self.nodes: dict[str, Node] = {}
        for node in nodes.values() if isinstance(nodes, Mapping) else nodes:
            if not isinstance(node, Node):
                raise InputError(f"expected nodes, found {node!r}; Simulation.of takes parts")
            if self.nodes.setdefault(node.id, node) is not node:
                raise InputError(f"two nodes have the id {node.id!r}")
        require_one_program(node.part for node in self.nodes.values())
        self._loss, self._duplication = _chance("loss", loss), _chance("duplication", duplication)
        self._delays = [
            nanoseconds("delay", each) for each in (delay if isinstance(delay, tuple | list) else [delay] * 2)
        ]
        if len(self._delays) != 2 or self._delays[0] > self._delays[1]:
            raise InputError(f"delay is a number of seconds, or the least and the most; found {delay!r}")
        self._random = random.Random(whole_number("seed", seed, 0))
        self._identities = random.Random(f"identities {seed}")  # apart, so that a restart changes no loss or delay
        self._seed_identities()
        self._now = 0
        self._order = itertools.count()
        self._agenda: list[tuple[int, int, str, tuple[str, bytes] | None]] = []  # time, order, node, message
        self._alarms: dict[str, int] = {}  # the last time put on the agenda for each node's timers

    @classmethod
    def of(
        cls, parts: Mapping[str, Any], replicas: Mapping[str, int] | None = None, bind: Any = None, **network: Any
    ) -> Simulation:
        """Makes the nodes too, as `bbrt.ray.launch` does."""
        return cls([Node(**each) for each in roster(parts, replicas, bind)], **network)

    @property
    def seconds(self) -> float:
        return self._now / SECOND

    def run(self, seconds: float) -> list[Output | Failure]:
        """Moves the clock on, and gives the outputs and failures meanwhile. Failures are also logged."""
        end = self._now + nanoseconds("the length of a run", seconds)
        reports: list[Output | Failure] = []
        self._seed_identities()  # a node may have been replaced
        for node in self.nodes.values():
            self._poll(node, reports)
        while self._agenda and self._agenda[0][0] <= end:
            self._now, _, id, message = heapq.heappop(self._agenda)
            if id in self.nodes:
                if message:
                    self.nodes[id].deliver(*message)
                self._poll(self.nodes[id], reports)
        self._now = end
        return reports

    def _seed_identities(self) -> None:
        for node in self.nodes.values():
            node.draw_identity = functools.partial(self._draw_identity, node)

    def _draw_identity(self, node: Node) -> Identity:
        """Passes over those that its peers remember from an earlier simulation with this seed."""
        peers = [self.nodes[id] for ids in node.peers.values() for id in ids if id in self.nodes]
        while True:
            identity = Identity.drawn(self._identities)
            if not any(peer.has_heard(node.id, identity.life) for peer in peers):
                return identity

    def _poll(self, node: Node, reports: list[Output | Failure]) -> None:
        for event in node.poll(self._now):
            if isinstance(event, Message):
                self._transmit(node.id, event)
                continue
            reports.append(event)
            if isinstance(event, Failure):
                logging.getLogger("bbrt").warning("node %r at %g s: %s", node.id, self.seconds, event.error)
        deadline = node.next_deadline()
        if deadline is not None and deadline != self._alarms.get(node.id):
            self._alarms[node.id] = deadline
            heapq.heappush(self._agenda, (deadline, next(self._order), node.id, None))

    def _transmit(self, sender: str, message: Message) -> None:
        if self._random.random() >= self._loss:
            for _ in range(1 + (self._random.random() < self._duplication)):
                arrival = self._now + self._random.randint(*self._delays)
                heapq.heappush(self._agenda, (arrival, next(self._order), message.to, (sender, message.data)))
