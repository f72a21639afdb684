import random
import re

import pytest

from bbrt.errors import ModelError
from bbrt.runtime.regex import Regex


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        (r"\d+", ["12"], ["\u0663", ""]),
        (r"\pL\p{Lu}\PL\p{^N}", ["\xe9\xc9 a"], ["\xe9\xe9 a", "\xe9\xc9 1"]),
        (r"[[:alpha:]][^[:^digit:]][\d-][]a]", ["a1-]", "Z00a"], ["11-]", "aa-]"]),
        (r"a$\n?", ["a"], ["a\n"]),
        (r"(?m)a$\n^b\z", ["a\nb"], ["ab"]),
        (r"\Qa.*\E+", ["a.*", "a.**"], ["ab"]),
        (r"a(?i)b(?-i:c)d|[^x]", ["aBcD", "y"], ["ABcd", "abCd", "X"]),
        (r"((?i)a)b", ["Ab"], ["AB"]),
        (r"(?s:.)(?P<name>.)", ["\na"], ["a\n"]),
        (r"\x41\x{1F600}\101\t\.", ["A\U0001f600A\t."], []),
        (r"a{,2}b{2,}c{1,2}?", ["a{,2}bbc", "a{,2}bbbcc"], ["abbc", "a{,2}bc", "a{,2}bbccc"]),
        (r"", [""], ["a"]),
        (r"(a*)*b", ["b", "aab"], ["a" * 5000]),  # a backtracking matcher never finishes this
    ],
)
def test_syntax(pattern, matching, others):
    assert [text for text in matching + others if Regex(pattern).matches(text)] == matching


@pytest.mark.parametrize(
    "pattern",
    ["(", ")", "[a", "*", "a**", r"(a)\1", "(?=a)", "[z-a]", "a{1001}", "a{2,1}", "\\", r"\p{Greek}", r"\x{110000}",
     "((a{1000}){1000}){1000}", "(" * 5000],
)  # fmt: skip
def test_bad_patterns(pattern):
    with pytest.raises(ModelError, match="is not valid"):
        Regex(pattern)


def random_pattern(choose, depth):
    if depth == 0:
        return choose(["a", "b", " ", ".", "[ab]", "[^a]", r"\w", ""])
    form = choose(["{}{}", "{}{}", "(?:{}|{})", "(?:{})*", "(?:{})+", "(?:{})?", "(?:{}){{1,2}}", r"{}\b", "^{}"])
    return form.format(random_pattern(choose, depth - 1), random_pattern(choose, depth - 1))


def test_random_patterns_agree_with_python():
    generator = random.Random(0)
    for _ in range(300):
        pattern = random_pattern(generator.choice, 3)
        regex = Regex(pattern)
        for length in range(6):
            text = "".join(generator.choices("ab ", k=length))
            assert regex.matches(text) == bool(re.fullmatch(pattern, text)), (pattern, text)
            expected, start = [], 0
            while start < length:
                ends = range(start + 2, length + 1)
                ends = [end for end in ends if re.compile(f"(?:{pattern})(?=.{{{length - end}}}$)").match(text, start)]
                expected += [(start, max(ends))] if ends else []
                start = max(ends, default=start + 1)
            assert list(regex.spans(text, 2)) == expected, (pattern, text)


def test_searching_does_not_read_the_text_again_from_each_start():
    assert len(list(Regex("a|a*b").spans("a" * 50_000, 1))) == 50_000
