"""What a node remembers about rounds: those that it has seen, and those that a collect is waiting on."""

from __future__ import annotations

from bisect import insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple

import numpy as np

from bbrt.errors import InputError
from bbrt.roles.plan import Channel, Trigger

WINDOW = 256  # the rounds remembered for each peer and message; anything older is stale
MAX_OPEN_ROUNDS = 256  # of one collect
MAX_LIVES = 64  # remembered for each peer and message; no network holds a message through so many restarts
MAX_STRAGGLERS = 3  # more would hide a longer burst from a predecessor, but ignore a mistaken successor for longer

Age = Literal["newest", "overtaken", "seen"]  # of a message, among those of its kind from its sender

# The round of this node that started an exchange, and by role the peer that is waiting for a reply and its round.
Context = tuple[int, dict[str, tuple[str, int]]]


class Identity(NamedTuple):
    """What tells a node from those that had its id before it. A node with an explicit incarnation has zeros."""

    life: int = 0  # sent in each message, for peers to keep each life's rounds apart
    offset: int = 0  # added to each round that is sent, so that an answer to another life fits no round of this one

    @classmethod
    def drawn(cls, generator: Random) -> Identity:
        return cls(generator.randrange(1, 1 << 32), generator.getrandbits(62))


class History:
    """The rounds seen of one message from one peer, for each of its lives, with the present life last.

    Identities have no order, so a life that is heard for the first time counts as the present one. It may in truth be
    a predecessor whose only message was slow. The mistake shows when an earlier life keeps talking, and is undone.
    """

    __slots__ = ("_stragglers", "lives", "present")

    def __init__(self) -> None:
        self.lives: dict[int, list[int]] = {}
        self.present = -1
        self._stragglers = 0  # new messages from earlier lives, since the last from the present one

    def begin(self, life: int, seen: list[int]) -> None:
        self.lives.pop(life, None)
        self.lives[life], self.present = seen, life
        if len(self.lives) > MAX_LIVES:
            del self.lives[next(iter(self.lives))]

    def note(self, life: int, round: int) -> Age:
        if (seen := self.lives.get(life)) is None:
            self.begin(life, seen := [])
        is_highest = not seen or round > seen[-1]
        if not is_highest and (round in seen or (len(seen) == WINDOW and round < seen[0])):
            return "seen"
        insort(seen, round)
        if len(seen) > WINDOW:
            del seen[0]
        if not is_highest:
            return "overtaken"
        if life != self.present:
            self._stragglers += 1
            if self._stragglers <= MAX_STRAGGLERS:
                return "overtaken"
            self.begin(life, seen)
        self._stragglers = 0
        return "newest"


@dataclass(slots=True)
class Round:
    context: Context | None
    deadline: int | None = None  # set by the first poll after it opens, since only that knows the time
    rows: dict[int, list[np.ndarray]] = field(default_factory=dict)  # by the sender's place among the peers

    def stacked(self) -> list[np.ndarray]:
        return [np.array(column) for column in zip(*(self.rows[place] for place in sorted(self.rows)))]


class Collector:
    """The open rounds of one collect, oldest first. Messages that are not replies share the one round 0."""

    def __init__(self, trigger: Trigger, channel: Channel, senders: Mapping[str, int], is_timed: bool) -> None:
        self.trigger, self.senders = trigger, senders
        self.is_reply, self.is_timed = channel.origin is not None, is_timed
        self.quorum = min(trigger.quorum or len(senders), len(senders))
        self.rounds: dict[int, Round] = {}
        if trigger.quorum > len(senders) and not trigger.period:
            raise InputError(f"{trigger.label} waits for {trigger.quorum} senders with no timeout, of {len(senders)}")

    def check(self, answers: int, arrays: Sequence[np.ndarray]) -> None:
        if (round := self.rounds.get(answers)) and round.rows:
            expected = [each.shape for each in next(iter(round.rows.values()))]
            if (found := [arrays[pick].shape for pick in self.trigger.picks]) != expected:
                raise InputError(f"{self.trigger.label} holds the shapes {expected}, and cannot stack {found}")

    def add(self, sender: str, answers: int, arrays: Sequence[np.ndarray], is_borrowed: bool) -> bool:
        """Whether this completes the round. A sender's later message takes the place of its earlier one."""
        if not self.is_reply and not self.rounds:
            self.rounds[0] = Round(None)
        if (round := self.rounds.get(answers)) is None:
            return False
        picked = [arrays[pick] for pick in self.trigger.picks]
        round.rows[self.senders[sender]] = [each.copy() for each in picked] if is_borrowed else picked
        return len(round.rows) >= self.quorum

    def close(self, number: int) -> Round:
        round = self.rounds.pop(number)
        if self.is_timed and round.rows:  # an earlier tick's round would undo this one
            self.rounds = {later: each for later, each in self.rounds.items() if later > number}
        return round

    def expired(self, now: int) -> list[int]:
        if not self.trigger.period:
            return []
        for round in self.rounds.values():
            if round.deadline is None:
                round.deadline = now + self.trigger.period
        return [number for number, round in self.rounds.items() if round.deadline is not None and round.deadline <= now]

    def next_deadline(self, now: int) -> int | None:
        if not self.rounds or not self.trigger.period:
            return None
        return min(now if round.deadline is None else round.deadline for round in self.rounds.values())
