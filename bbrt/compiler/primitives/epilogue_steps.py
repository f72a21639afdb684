"""What follows a kernel's own work, as a list of named steps."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple


class Stage(enum.IntEnum):
    """The kinds of step, in the order in which a kernel applies them. It has at most one of each."""

    ADDEND = enum.auto()
    CURVE = enum.auto()
    SCALE = enum.auto()
    SHIFT = enum.auto()
    CLAMP = enum.auto()
    CHAIN = enum.auto()


class EpilogueStep(NamedTuple):
    stage: Stage
    name: str  # for `explain`
    settings: tuple[tuple[str, float], ...] = ()  # the fields of the Activation that it sets


class Activation(NamedTuple):
    """clamp(curve(x) * scale + shift, low, high). The default changes nothing."""

    low: float = -math.inf
    high: float = math.inf
    curve: int = 0
    slope: float = 0.0
    scale: float = 1.0
    shift: float = -0.0


def activation_of(steps: Sequence[EpilogueStep]) -> Activation:
    settings: dict[str, Any] = {name: number for step in steps for name, number in step.settings}
    return Activation(**settings)


def describe(steps: Sequence[EpilogueStep]) -> str:
    return " ".join(step.name for step in steps)
