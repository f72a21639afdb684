"""What `partition` tells a node, beside the compiled models. All of it is plain data."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

INVOCATION, TIMER, MESSAGE, COLLECT = "invocation", "timer", "message", "collect"


class Channel(NamedTuple):
    """A Send and its Recv."""

    name: str
    sender: str
    receiver: str
    types: list[tuple[int, tuple[int | None, ...]]]  # each tensor's element type and shape
    origin: int | None  # for a reply, the receiver's trigger that asked
    is_timed: bool  # a timer sends it, so a newer message makes the older ones stale


class Trigger(NamedTuple):
    """Its *values* are its arguments, then the tensors of state that it reads, then its model's results."""

    kind: str
    label: str
    channel: int  # of a message or collect
    picks: list[int]  # the tensors of the message that are its arguments
    period: int  # in nanoseconds: a timer's, or a collect's timeout, where 0 is none
    quorum: int  # how many messages complete a collect, where 0 is one from every peer
    reads: list[int]  # positions among the tensors of state
    writes: list[tuple[int, int]]  # such a position, and a value
    sends: list[tuple[int, int | None, list[int]]]  # a channel, the value of its condition, and those of its tensors
    outputs: list[tuple[str, int]]
    slots: list[str]
    block: int | None  # of the part's file, holding its model; None if it computes nothing


class Plan(NamedTuple):
    role: str
    roles: list[str]
    program: bytes  # a digest of the whole program, which its parts and messages share
    channels: dict[int, Channel]  # numbered throughout the program, as triggers are
    triggers: dict[int, Trigger]
    states: dict[str, tuple[Any, int]]  # each one's template, and the position of its first tensor
    initial: list[np.ndarray]
