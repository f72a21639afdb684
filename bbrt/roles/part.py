"""One role's share of a program, precompiled."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bbrt.errors import InputError, ModelError, RunError
from bbrt.loading import compile, load
from bbrt.loading.model import Model
from bbrt.loading.store import open_shared
from bbrt.program import describe_tensor
from bbrt.roles.envelope import PART
from bbrt.roles.messages import Codec
from bbrt.roles.plan import MESSAGE, Channel, Plan, Trigger
from bbrt.runtime import file
from bbrt.runtime.mapping import OpenFile


def unbound(*arguments: Any, **keywords: Any) -> None:
    """Stands in a slot until a node fills it."""
    raise RunError("only a Node fills this slot")


class Part:
    """Made by `bbrt.partition` or `Part.load`. Its nodes share its programs and weights."""

    def __init__(self, data: np.ndarray, name: str = "the part") -> None:
        self._data = data
        contents, blocks = PART.unpack(data, name)
        try:
            plan = Plan(*contents)
            channels = {number: Channel(*each) for number, each in plan.channels.items()}
            triggers = {number: Trigger(*each) for number, each in plan.triggers.items()}
            self.plan = plan._replace(channels=channels, triggers=triggers)
            self.codecs = {number: Codec(plan.program, number, channel) for number, channel in channels.items()}
            self._files = {
                number: file.File(blocks[each.block], name)
                for number, each in triggers.items()
                if each.block is not None
            }
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{name} is damaged: {error!r}") from None
        self.models = {
            number: load(saved, bind=dict.fromkeys(triggers[number].slots, unbound))
            for number, saved in self._files.items()
        }
        self.role: str = plan.role
        self.slots = sorted({slot for trigger in triggers.values() for slot in trigger.slots})
        self.peer_roles = sorted(
            {each.receiver if each.sender == self.role else each.sender for each in channels.values()}
        )

    @classmethod
    def packed(cls, plan: Plan, blocks: Sequence[np.ndarray]) -> Part:
        return cls(PART.pack(plan, blocks))

    @classmethod
    def load(cls, source: str | os.PathLike[str] | bytes) -> Part:
        """From a file that `save` wrote, or its bytes."""
        if isinstance(source, str | os.PathLike):
            with OpenFile(os.fsdecode(source)) as opened:
                return open_shared(opened, lambda data: cls(data, repr(opened.path)))
        if not isinstance(source, bytes | bytearray | memoryview):
            raise InputError(f"expected a part, or the path or bytes of one; found a {type(source).__name__}")
        return cls(file.join([bytes(source)]))

    def save(self, path: str | os.PathLike[str]) -> None:
        file.save(path, [self._data])

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (self._data,)

    def __repr__(self) -> str:
        return f"<bbrt.Part {self.role!r}: {', '.join(each.label for each in self.plan.triggers.values())}>"

    def bound(self, bind: Mapping[str, Any], threads: int | None, max_memory: int | None) -> dict[int, Model]:
        """The model of each trigger, for a node with these fillings and limits."""
        if not isinstance(bind, Mapping) or bind.keys() != set(self.slots):
            found = list(bind) if isinstance(bind, Mapping) else bind
            raise InputError(f"role {self.role!r} has the slots {self.slots}, and bind gives {found!r}")
        models = dict(self.models)
        for number, shared in self.models.items():
            fillings = {name: bind[name] for name in self.plan.triggers[number].slots}
            if not all(map(callable, fillings.values())):  # an ONNX model has to be compiled in
                models[number] = compile(self._files[number], bind=fillings, threads=threads, max_memory=max_memory)
            elif fillings or shared.hosting or (threads, max_memory) != (None, None):
                # Hosting holds what is a node's own: its fillings, and its place in a seed's sequence.
                count = shared.threads if threads is None else threads
                models[number] = shared.with_settings(count, max_memory, fillings)
        return models

    def explain(self) -> str:
        """Each trigger, with what it receives, its op list, and what it sends."""

        def contents(channel: Channel) -> str:
            return ", ".join(describe_tensor(*each) for each in channel.types)

        lines = []
        for number, trigger in self.plan.triggers.items():
            lines.append(f"on {trigger.label}:")
            if trigger.kind == MESSAGE:
                channel = self.plan.channels[trigger.channel]
                lines.append(f"  Recv {channel.name!r} from {channel.sender!r}: {contents(channel)}")
            if number in self.models:
                lines += [f"  {line}" for line in self.models[number].explain().splitlines()]
            for channel in (self.plan.channels[each] for each, _, _ in trigger.sends):
                whom = "every" if channel.origin is None else "the asking"
                lines.append(f"  Send {channel.name!r} to {whom} {channel.receiver!r}: {contents(channel)}")
        return "\n".join(lines)
