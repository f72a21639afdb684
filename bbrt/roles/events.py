"""What a node hands back to its host."""

from typing import Any, NamedTuple

from bbrt.errors import Error


class Message(NamedTuple):
    """Bytes for the host to `deliver` to the peer `to`."""

    to: str
    data: bytes


class Output(NamedTuple):
    """A value that the program returns. `round` is what `invoke` gave, if an invocation of this node led to it."""

    node: str
    name: str
    value: Any
    round: int


class Failure(NamedTuple):
    """A refused message or a failed trigger. The node carries on, with its state as it was."""

    node: str
    error: Error
    round: int = 0  # of a failed trigger, as in `Output`


Event = Message | Output | Failure
