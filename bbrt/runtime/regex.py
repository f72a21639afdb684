"""Regular expressions in RE2's syntax, which ONNX specifies, matched in time linear in the text.

Python's `re` reads several constructs differently, and can backtrack for ever. Here a pattern becomes a graph of
states, and the sets of them that a text reaches are remembered as they are met.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from bbrt.errors import ModelError
from bbrt.runtime.regex_syntax import Assertion, Characters, Choice, Pattern, Repeat, is_word, parse

MAX_STATES = 200_000  # counted repeats multiply
MAX_REMEMBERED = 100_000  # moves between sets of states
ACCEPT = 0


@dataclass(eq=False, slots=True)
class _Position:
    """The states that a match may be in, after a character of some kind."""

    states: frozenset[int]
    previous: str
    # By the next character ("" at the end): whether a match ends before it, and the position after it.
    moves: dict[str, tuple[bool, _Position | None]] = field(default_factory=dict)


def _kind(character: str) -> str:
    """A character that every assertion takes for this one."""
    return character if character in ("", "\n") else "a" if is_word(character) else " "


class Regex:
    def __init__(self, pattern: str) -> None:
        self._states: list[tuple[Characters | Assertion | None, list[int]]] = [(None, [])]  # a test, and what follows
        try:
            self._start = frozenset([self._build(parse(pattern), ACCEPT)])
        except (ValueError, RecursionError) as error:
            raise ModelError(f"the pattern {pattern!r} is not valid: {error}") from None
        self._positions: dict[tuple[frozenset[int], str], _Position] = {}
        self._remembered = 0

    def _add(self, test: Characters | Assertion | None, following: list[int]) -> int:
        if len(self._states) == MAX_STATES:
            raise ValueError("it is too large")
        self._states.append((test, following))
        return len(self._states) - 1

    def _build(self, pattern: Pattern, after: int) -> int:
        """The state that matches `pattern` and goes on to `after`."""
        if isinstance(pattern, Choice):
            starts = []
            for option in pattern.options:
                starts.append(after)
                for part in reversed(option):
                    starts[-1] = self._build(part, starts[-1])
            return self._add(None, starts)
        if isinstance(pattern, Repeat):
            start = after
            if pattern.most is None:
                start = self._add(None, [after])
                self._states[start][1].append(self._build(pattern.part, start))
            for _ in range(pattern.least, pattern.most or 0):
                start = self._add(None, [after, self._build(pattern.part, start)])
            for _ in range(pattern.least):
                start = self._build(pattern.part, start)
            return self._add(None, [start])
        return self._add(pattern, [after])

    def _position(self, states: frozenset[int], previous: str) -> _Position:
        key = states, _kind(previous)
        return self._positions.get(key) or self._positions.setdefault(key, _Position(*key))

    def _move(self, position: _Position, character: str) -> tuple[bool, _Position | None]:
        reached, pending, following = set(position.states), list(position.states), set()
        while pending:
            test, targets = self._states[pending.pop()]
            if isinstance(test, Characters):
                if character and character in test:
                    following.update(targets)
            elif test is None or test.holds(position.previous, character):
                pending += set(targets) - reached
                reached.update(targets)
        self._remembered += 1
        if self._remembered > MAX_REMEMBERED:
            self._positions, self._remembered = {}, 0
        move = ACCEPT in reached, self._position(frozenset(following), character) if following else None
        position.moves[character] = move
        return move

    def matches(self, text: str) -> bool:
        """Whether all of the text matches."""
        position = self._position(self._start, "")
        for character in text:
            following = (position.moves.get(character) or self._move(position, character))[1]
            if following is None:
                return False
            position = following
        return (position.moves.get("") or self._move(position, ""))[0]

    def spans(self, text: str, shortest: int = 0) -> Iterator[tuple[int, int]]:
        """The leftmost and longest matches of at least this length, without overlaps."""
        characters = [*text, ""]
        # Where an attempt that arrives here ends. It spares later attempts from reading the same text again.
        ends: dict[tuple[int, _Position], int] = {}
        start = 0
        while start < len(characters):
            position: _Position | None = self._position(self._start, characters[start - 1])
            index, end, trail = start, -1, []
            while position is not None:
                if ends and (index, position) in ends:
                    end = max(end, ends[index, position])
                    break
                trail.append(position)
                accepts, position = position.moves.get(characters[index]) or self._move(position, characters[index])
                end = index if accepts else end
                index += 1
            found = end - start >= shortest
            if found:
                yield start, end
            resume = max(end if found else start, start + 1)
            for later in range(resume + 1, index):
                ends[later, trail[later - start]] = end if end >= later else -1
            start = resume
