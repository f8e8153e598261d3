import itertools
import re

import pytest

from shoal.text.constraints.lark_regex import lark_to_regex


@pytest.mark.parametrize(
    ("grammar", "same"),
    [
        ('start: "a" b+ ["."]\nb: "b" | "c"', r"a[bc]+\.?"),
        ('?start: "ab"~2 -> two // "c"\n  | "A"i{1,2}\n  | X?\n X.2: /c|\\./', r"abab|[aA]{1,2}|c|\.|"),
        ('start: ("." /(.*)/ LF)+ "a"~0..1\r\n\r\n%import common.LF', r"(\..*\n)+a?"),
        ('start: "a\\n" /./s', r"a\n[\s\S]"),
    ],
)
def test_the_regex_has_the_grammar_s_language(grammar, same):
    made = re.compile(lark_to_regex(grammar))
    for text in ("".join(each) for size in range(5) for each in itertools.product("abc.\n", repeat=size)):
        assert bool(made.fullmatch(text)) == bool(re.fullmatch(same, text)), text


DOUBLING = "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "a"'


@pytest.mark.parametrize(
    "grammar", ["", 'start: "(" start? ")"', 'start: "a"\n%ignore " "', "start: other", 'start: "a".."z"', DOUBLING]
)
def test_a_grammar_that_is_no_regex_gives_none(grammar):
    assert lark_to_regex(grammar) is None
