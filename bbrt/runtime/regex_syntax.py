"""Reads RE2's syntax. A bad pattern raises ValueError."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass

MAX_REPEAT = 1000  # RE2's limit
# Each pair of characters is a range.
NAMED_RANGES = {
    "alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f", "digit": "09",
    "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  ", "upper": "AZ",
    "word": "09AZ__az", "xdigit": "09AFaf",
}  # fmt: skip
ESCAPED_RANGES = {"d": "09", "s": "\t\n\f\r  ", "w": NAMED_RANGES["word"]}
CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v"))
CATEGORY = "C[cfos]?|L[lmotu]?|M[cen]?|N[dlo]?|P[cdefios]?|S[ckmo]?|Z[lps]?"


@dataclass(frozen=True)
class Characters:
    ranges: str = ""
    category: str | None = None
    subsets: tuple[Characters, ...] = ()
    negated: bool = False
    any_case: bool = False

    def _lists(self, character: str) -> bool:
        if self.category is not None:
            return unicodedata.category(character).startswith(self.category)
        return any(low <= character <= high for low, high in zip(self.ranges[::2], self.ranges[1::2]))

    def __contains__(self, character: str) -> bool:
        forms = (
            {character, character.lower(), character.upper(), character.casefold()} if self.any_case else {character}
        )
        listed = any(self._lists(form) for form in forms if len(form) == 1)
        return (listed or any(character in subset for subset in self.subsets)) != self.negated


def is_word(character: str) -> bool:
    return (character.isascii() and character.isalnum()) or character == "_"


@dataclass(frozen=True)
class Assertion:
    kind: str  # the letter of its escape; ^ and $ for the ends of a line

    def holds(self, before: str, after: str) -> bool:
        if self.kind in "bB":
            return (is_word(before) != is_word(after)) == (self.kind == "b")
        neighbour = before if self.kind in "A^" else after
        return not neighbour or (neighbour == "\n" and self.kind in "^$")


@dataclass(frozen=True)
class Choice:
    options: list[list[Pattern]]


@dataclass(frozen=True)
class Repeat:
    part: Pattern
    least: int
    most: int | None


Pattern = Characters | Assertion | Choice | Repeat


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0
        self.flags: set[str] = set()

    def take(self, expression: str) -> re.Match[str] | None:
        if found := re.compile(expression, re.DOTALL | re.ASCII).match(self.text, self.position):
            self.position = found.end()
        return found

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{problem} at position {self.position}")

    def characters(self, ranges: str = "", category: str | None = None, negated: bool = False) -> Characters:
        return Characters(ranges, category, (), negated, "i" in self.flags)

    def literal(self) -> str:
        if found := self.take(r"\\x(?:\{([0-9a-fA-F]{1,6})\}|([0-9a-fA-F]{2}))"):
            return chr(int(found[1] or found[2], 16))
        if found := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(found[1], 8))
        if found := self.take(r"\\([afnrtv]|[^0-9A-Za-z])"):
            return CONTROLS.get(found[1], found[1])
        if found := self.take(r"[^\\]"):
            return found[0]
        raise self.error("an unknown escape" if self.position < len(self.text) else "a missing ]")

    def escaped_class(self) -> Characters | None:
        if found := self.take(r"\\([dswDSW])"):
            return self.characters(ESCAPED_RANGES[found[1].lower()], negated=found[1].isupper())
        if found := self.take(rf"\\([pP])(?:([CLMNPSZ])|\{{(\^?)(?:Any|({CATEGORY}))\}})"):
            return self.characters(category=found[2] or found[4] or "", negated=(found[1] == "P") != bool(found[3]))
        if self.take(r"\\[pP]"):
            raise self.error("a Unicode class that is not a general category (scripts are not supported)")
        return None

    def bracket(self) -> Characters:
        negated = bool(self.take(r"\^"))
        subsets: list[Characters] = []
        while not (subsets and self.take(r"\]")):
            if found := self.take(r"\[:(\^?)(\w+):\]"):
                if found[2] not in NAMED_RANGES:
                    raise self.error("an unknown class")
                subsets.append(self.characters(NAMED_RANGES[found[2]], negated=bool(found[1])))
            elif subset := self.escaped_class():
                subsets.append(subset)
            else:
                low = self.literal()
                high = self.literal() if self.take(r"-(?!\])") else low
                if high < low:
                    raise self.error("a range that runs backwards")
                subsets.append(self.characters(low + high))
        return Characters(subsets=tuple(subsets), negated=negated)

    def group(self) -> list[Pattern]:
        outer = self.flags
        if found := self.take(r"\?([imsU]*)(?:-([imsU]+))?([:)])"):
            self.flags = (outer | set(found[1])) - set(found[2] or "")
            if found[3] == ")":
                return []
        elif not self.take(r"\?P?<\w+>") and self.take(r"\?"):
            raise self.error("a kind of group that RE2 lacks")
        inside = self.choice()
        if not self.take(r"\)"):
            raise self.error("a missing )")
        self.flags = outer
        return [inside]

    def atoms(self) -> list[Pattern]:
        if self.take(r"\("):
            return self.group()
        if self.take(r"\["):
            return [self.bracket()]
        if self.take(r"\."):
            return [Characters("" if "s" in self.flags else "\n\n", negated=True)]
        if found := self.take(r"[$^]"):
            return [Assertion(found[0] if "m" in self.flags else "A" if found[0] == "^" else "z")]
        if found := self.take(r"\\([AzbB])"):
            return [Assertion(found[1])]
        if found := self.take(r"\\Q(.*?)(?:\\E|\Z)"):
            return [self.characters(character * 2) for character in found[1]]
        return [self.escaped_class() or self.characters(self.literal() * 2)]

    def counts(self) -> tuple[int, int | None] | None:
        """A repeat's bounds. Whether it is lazy changes neither whole matches nor longest ones."""
        if found := self.take(r"([*+?])\??"):
            return int(found[1] == "+"), 1 if found[1] == "?" else None
        if not (found := self.take(r"\{(\d+)(,?)(\d*)\}\??")):
            return None
        least, most = int(found[1]), int(found[3] or found[1])
        if not least <= most <= MAX_REPEAT:
            raise self.error("a bad repeat count")
        return least, None if found[2] and not found[3] else most

    def choice(self) -> Choice:
        options: list[list[Pattern]] = [[]]
        can_repeat = False
        while not self.take(r"(?=\))|\Z"):
            if self.take(r"\|"):
                options.append([])
            elif counts := self.counts():
                if not (can_repeat and options[-1]):
                    raise self.error("nothing to repeat")
                options[-1][-1], can_repeat = Repeat(options[-1][-1], *counts), False
            else:
                options[-1] += self.atoms()
                can_repeat = True
        return Choice(options)


def parse(text: str) -> Pattern:
    reader = _Reader(text)
    pattern = reader.choice()
    if reader.position < len(text):
        raise reader.error("an unexpected )")
    return pattern
