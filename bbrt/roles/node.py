"""A running part. It does no I/O and reads no clock: its host gives it bytes and the time, and takes its events."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from random import SystemRandom
from types import MappingProxyType
from typing import Any

import numpy as np

from bbrt.errors import Error, InputError, ModelError, RunError
from bbrt.roles.envelope import SAVED_STATE
from bbrt.roles.events import Event, Failure, Message, Output
from bbrt.roles.messages import decode
from bbrt.roles.part import Part
from bbrt.roles.plan import COLLECT, INVOCATION, MESSAGE, TIMER
from bbrt.roles.rounds import MAX_OPEN_ROUNDS, Collector, Context, History, Identity, Round
from bbrt.runtime import arguments
from bbrt.runtime.hosted.slots import filled_in
from bbrt.runtime.options import whole_number

ROUND_BITS = 44  # a round's higher bits are the node's incarnation


def _peers_of(part: Part, id: str, peers: Any) -> dict[str, dict[str, int]]:
    """For each role that the part talks to, the place of each of its peers."""
    if not isinstance(peers, Mapping) or not set(part.peer_roles) <= peers.keys() <= set(part.plan.roles):
        found = list(peers) if isinstance(peers, Mapping) else peers
        raise InputError(f"role {part.role!r} needs peers for the roles {part.peer_roles}; found {found!r}")
    places = {}
    for role in part.peer_roles:
        ids = peers[role]
        is_list = isinstance(ids, Collection) and not isinstance(ids, str)
        if not (is_list and all(isinstance(each, str) for each in ids) and len(set(ids)) == len(ids)):
            raise InputError(f"peers[{role!r}] must be a list of distinct strings; found {ids!r:.200}")
        places[role] = {peer: place for place, peer in enumerate(ids) if peer != id}
    return places


def _histories_of(seen: Mapping[tuple[Any, ...], Sequence[int]]) -> dict[tuple[str, int], History]:
    """From a snapshot, whose keys are a peer, a channel and a life. The first release wrote no life."""
    histories: dict[tuple[str, int], History] = defaultdict(History)
    for (sender, channel, *life), rounds in seen.items():
        histories[sender, channel].begin(life[0] if life else 0, [int(round) for round in rounds])
    return histories


class Node:
    """One machine of a role. Use it from one thread at a time.

    `part` is a `Part`, or the path or bytes of one. `peers` lists the ids of the nodes of each role that this one talks
    to, and `bind` fills its slots. A node takes a random identity, so its peers hear it after a restart. With an
    `incarnation` it draws nothing, and each restart needs a higher one.
    """

    def __init__(
        self,
        part: Any,
        id: str,
        peers: Mapping[str, Sequence[str]] | None = None,
        bind: Mapping[str, Any] | None = None,
        *,
        incarnation: int | None = None,
        max_message_bytes: int = 1 << 28,
        max_events: int = 4096,
        max_memory: int | None = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(id, str):
            raise InputError(f"a node's id is a string, not {id!r}")
        self.part: Part = part if isinstance(part, Part) else Part.load(part)
        self.id, plan = id, self.part.plan
        self.peers = _peers_of(self.part, id, {} if peers is None else peers)
        self._max_message_bytes = whole_number("max_message_bytes", max_message_bytes, 1)
        self._max_events = whole_number("max_events", max_events, 1)
        self._round = 0
        self.draw_identity: Callable[[], Identity] = functools.partial(Identity.drawn, SystemRandom())
        self._identity: Identity | None = None  # drawn for the first message, so that a simulation can seed it
        if incarnation is not None:
            self._round = whole_number("incarnation", incarnation, 0, (1 << 63 - ROUND_BITS) - 1) << ROUND_BITS
            self._identity = Identity()
        self._born = self._round  # rounds up to this one are a predecessor's
        self._models = self.part.bound({} if bind is None else bind, threads, max_memory)
        self._program, self._triggers, self._codecs = plan.program, plan.triggers, self.part.codecs
        self._tensors = list(plan.initial)  # never written in place, so nodes share them
        self._events: list[Event] = []
        self._turned_away = 0
        self._now = 0
        self._histories: dict[tuple[str, int], History] = defaultdict(History)  # by peer and channel
        self._ticks = dict.fromkeys(self._numbers(TIMER), 0)
        self._due: dict[int, int] = {}  # empty until the first poll starts the timers
        self._receivers = {plan.triggers[number].channel: number for number in self._numbers(MESSAGE)}
        self._incoming = {channel: self._codecs[channel] for channel in self._receivers}
        # What an earlier message asked is kept only for the triggers that pass a question on and wait for the answer.
        origins = {plan.channels[channel].origin for channel in self._receivers}
        relays = origins.intersection([*self._numbers(MESSAGE), *self._numbers(COLLECT)])
        self._contexts: dict[int | None, dict[int, Context]] = {number: {} for number in relays}
        self._collectors: dict[int, Collector] = {}
        self._fed: dict[int, list[int]] = {}  # the collects of each channel
        self._opened: dict[int | None, list[int]] = {}  # the collects that wait for the replies to each trigger
        for number in self._numbers(COLLECT):
            trigger = plan.triggers[number]
            channel = plan.channels[trigger.channel]
            senders = self.peers[channel.sender]
            self._collectors[number] = Collector(trigger, channel, senders, channel.origin in self._ticks)
            self._fed.setdefault(trigger.channel, []).append(number)
            self._opened.setdefault(channel.origin, []).append(number)

    def __repr__(self) -> str:
        return f"<bbrt.Node {self.id!r} of role {self.part.role!r}>"

    def _numbers(self, kind: str) -> list[int]:
        return [number for number, trigger in self._triggers.items() if trigger.kind == kind]

    @property
    def state(self) -> Mapping[str, Any]:
        """Each `State` by name, as read-only arrays that later triggers do not change."""
        views = [np.broadcast_to(each, each.shape) for each in self._tensors]
        states = self.part.plan.states.items()
        return MappingProxyType({name: filled_in(form, views[first:].__getitem__) for name, (form, first) in states})

    def invoke(self, /, *positional: Any, **named: Any) -> int:
        """Runs the role's share of the traced function, and gives the round that its outputs will carry.

        Inputs that do not fit raise `InputError`. Everything else is an event.
        """
        if not (numbers := self._numbers(INVOCATION)):
            raise InputError(f"role {self.part.role!r} has nothing to invoke: only timers and messages trigger it")
        if len(self._events) >= self._max_events:
            raise RunError(f"node {self.id!r} holds {len(self._events):,} events; poll it before invoking it again")
        program, reads = self._models[numbers[0]].program, self._triggers[numbers[0]].reads
        program = program._replace(inputs=program.inputs[: len(program.inputs) - len(reads)])
        feed = arguments.check_feed(program, arguments.name_inputs(program, positional, named))
        values = [
            feed[port.name] if port.dtype.hasobject else arguments.convert(port, feed[port.name], None, sys.maxsize)
            for port in program.inputs
        ]
        return self._fire(numbers[0], values, None, raised=InputError)

    def deliver(self, sender: str, data: Any) -> None:
        """Takes a message from the peer `sender`, and runs what it triggers. `data` may be reused afterwards."""
        if len(self._events) >= self._max_events:
            self._turned_away += 1
            return
        try:
            view = memoryview(data).cast("B")
            if len(view) > self._max_message_bytes:
                raise InputError(f"it has {len(view):,} bytes, over max_message_bytes of {self._max_message_bytes:,}")
            codec, life, round, answers, arrays = decode(view, self._program, self._incoming)
            channel, collects = codec.channel, self._fed.get(codec.number, ())
            if sender not in self.peers[channel.sender]:
                raise InputError(f"{channel.name!r} comes from the role {channel.sender!r}, which has no such peer")
            if (channel.origin is None) != (answers == 0):
                raise InputError(f"{channel.name!r} answers round {answers}, which this node did not start")
            if answers:
                if self._identity is None or not self._born < answers - self._identity.offset <= self._round:
                    return  # a predecessor asked
                answers -= self._identity.offset
            for number in collects:
                self._collectors[number].check(answers, arrays)
        except (InputError, TypeError) as error:
            self._events.append(Failure(self.id, InputError(f"refused a message from {sender!r:.100}: {error}")))
            return
        age = self._histories[sender, codec.number].note(life, round)
        if age == "seen" or (age == "overtaken" and channel.is_timed):
            return
        contexts = self._contexts.get(channel.origin)
        context = (answers, {}) if contexts is None else contexts.get(answers)
        if context is None:
            return  # so many questions have been passed on since that its asker is forgotten
        self._fire(self._receivers[codec.number], arrays, (context[0], context[1] | {channel.sender: (sender, round)}))
        for number in collects:
            collector = self._collectors[number]
            is_latest = collector.is_reply or age == "newest"
            if is_latest and collector.add(sender, answers, arrays, type(data) is not bytes):
                self._finish(number, answers)

    def poll(self, now_ns: int) -> list[Event]:
        """Runs the timeouts and timers that are due, and gives the events since the last poll."""
        if type(now_ns) is not int:
            now_ns = whole_number("now_ns", now_ns, 0)
        if now_ns > self._now:
            self._now = now_ns
        if self._collectors or self._ticks:
            self._expire()  # first, so that a tick at the same moment sees what a collect has set
            self._tick()
            self._expire()  # which starts the timeouts of the rounds that have just opened
        events, self._events = self._events, []
        if self._turned_away:
            problem = f"refused {self._turned_away:,} messages while max_events of {self._max_events:,} were waiting"
            events.append(Failure(self.id, RunError(problem)))
            self._turned_away = 0
        return events

    def next_deadline(self) -> int | None:
        """When to `poll` next, in its nanoseconds, or None if only a message or an invocation can cause anything."""
        if self._events or (self._ticks and not self._due):
            return self._now
        timeouts = [collector.next_deadline(self._now) for collector in self._collectors.values()]
        return min((each for each in (*self._due.values(), *timeouts) if each is not None), default=None)

    def _tick(self) -> None:
        for number, count in self._ticks.items():
            period = self._triggers[number].period
            late = self._now - self._due.setdefault(number, self._now + period)
            if late >= 0:
                self._due[number] += (late // period + 1) * period  # missed ticks are skipped
                self._ticks[number] += 1
                self._fire(number, [np.array(count, np.int64)], None)

    def _expire(self) -> None:
        for number, collector in self._collectors.items():
            for round in collector.expired(self._now):
                if round in collector.rounds:
                    self._finish(number, round)

    def _finish(self, number: int, round: int) -> None:
        closed = self._collectors[number].close(round)
        if closed.rows:
            self._fire(number, closed.stacked(), closed.context)

    def _fire(self, number: int, values: list[Any], context: Context | None, raised: Any = ()) -> int:
        """Runs a trigger as a new round. Nothing is kept or sent unless all of it succeeds."""
        trigger, tensors, round = self._triggers[number], self._tensors, self._round + 1
        started, askers = context or (0, {})
        started = started or round
        events: list[Event] = []
        try:
            if trigger.reads:
                values = values + [tensors[position] for position in trigger.reads]
            if (model := self._models.get(number)) is not None:
                results = model(*values)
                values = [*values, *results] if type(results) is tuple else [*values, results]
            for position, value in trigger.writes:
                if values[value].shape != tensors[position].shape:
                    raise RunError(f"a state of shape {tensors[position].shape} is set to {values[value].shape}")
            for channel, condition, sent in trigger.sends:
                if condition is None or values[condition]:
                    events += self._messages(channel, [values[value] for value in sent], round, askers)
        except raised:
            raise
        except Error as error:
            failure = RunError(f"{trigger.label} failed: {error}")
            failure.__cause__ = error
            self._events.append(Failure(self.id, failure, started))
            self._round = round
            return round
        self._round = round
        self._events += events
        for name, value in trigger.outputs:
            is_kept = trigger.writes and any(value == written for _, written in trigger.writes)
            self._events.append(Output(self.id, name, values[value].copy() if is_kept else values[value], started))
        for position, value in trigger.writes:
            tensors[position] = values[value]
        if events and (self._contexts or self._opened):
            self._await_replies(number, round, (started, askers))
        return round

    def _messages(self, number: int, arrays: list[Any], round: int, askers: Mapping[str, Any]) -> list[Message]:
        if self._identity is None:
            self._identity = self.draw_identity()
        codec, (life, offset) = self._codecs[number], self._identity
        if codec.channel.origin is None:
            data = codec.encode(arrays, life, round + offset, 0, self._max_message_bytes)
            return [Message(peer, data) for peer in self.peers[codec.channel.receiver]]
        peer, answers = askers[codec.channel.receiver]
        return [Message(peer, codec.encode(arrays, life, round + offset, answers, self._max_message_bytes))]

    def _await_replies(self, number: int, round: int, context: Context) -> None:
        if (contexts := self._contexts.get(number)) is not None:
            contexts[round] = context
            if len(contexts) > self._max_events:
                del contexts[next(iter(contexts))]
        for collect in self._opened.get(number, ()):
            collector = self._collectors[collect]
            collector.rounds[round] = Round(context)
            if len(collector.rounds) > MAX_OPEN_ROUNDS:
                oldest = next(iter(collector.rounds))
                if collector.trigger.period:  # its timeout comes early
                    self._finish(collect, oldest)
                elif collector.rounds.pop(oldest).rows:
                    problem = f"{collector.trigger.label} gave up the oldest of {MAX_OPEN_ROUNDS} unfinished rounds"
                    self._events.append(Failure(self.id, RunError(problem)))

    def has_heard(self, peer: str, life: int) -> bool:
        """Whether it remembers a message from this life of a peer."""
        histories = [self._histories.get((peer, channel)) for channel in self._receivers]
        return any(history and life in history.lives for history in histories)

    def snapshot(self) -> bytes:
        """Its state, its counts of rounds and ticks, and what it knows of duplicates, for `restore`."""
        seen = {
            (*key, life): np.array(rounds, np.uint64)
            for key, history in self._histories.items()
            for life, rounds in history.lives.items()
        }
        contents = self._program, self.part.role, self._tensors, self._round, self._ticks, seen
        return SAVED_STATE.pack(contents).tobytes()

    def restore(self, data: bytes) -> None:
        """Continues from a `snapshot` of a node of the same part. Unfinished rounds are lost, as messages can be."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InputError(f"expected the bytes that snapshot gave, found a {type(data).__name__}")
        contents, _ = SAVED_STATE.unpack(np.frombuffer(bytes(data), np.uint8), "the snapshot")
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            program, role, tensors, round, ticks, seen = contents
            if (program, role) != (self._program, self.part.role):
                raise ModelError(
                    f"the snapshot is of role {role!r} in the program {program.hex()}, "
                    f"and this node is of role {self.part.role!r} in {self._program.hex()}"
                )
            pairs = zip(tensors, self._tensors, strict=True)
            if all((a.dtype, a.shape) == (b.dtype, b.shape) for a, b in pairs) and ticks.keys() == self._ticks.keys():
                self._histories, self._round = _histories_of(seen), max(self._round, round)
                self._tensors, self._ticks = tensors, ticks
                for collector in self._collectors.values():
                    collector.rounds.clear()
                return
        raise ModelError("the snapshot is damaged: its contents do not fit the part")
