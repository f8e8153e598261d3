import re

import pytest

from shoal.text.constraints.constraint import Constraint
from tests.support.chats.grammars import count_valid
from tests.support.models import END

# Among them an Arabic-Indic digit, a full-width one, and an outlined one that Python 3.13 doesn't know.
CHARACTERS = ["7", "a", "_", "-", "é", "\u0663", "\uff13", "\U0001ccf3"]


@pytest.fixture(scope="module")
def accepted(grammars):
    def accepted(constraint, form="{}"):
        texts = {each: [*form.format(each).encode(), END] for each in CHARACTERS}
        return [each for each, text in texts.items() if count_valid(grammars.compile(constraint), text) == len(text)]

    return accepted


@pytest.mark.parametrize("pattern", [r"\d", r"\w", r"\D", r"\W", r"[\d-]", r"[^\w-]", r"[\Wa]"])
def test_digit_and_word_classes_are_ascii_in_a_regex_as_in_a_schema(accepted, pattern):
    expected = [each for each in CHARACTERS if re.fullmatch(pattern, each, re.ASCII)]
    assert accepted(Constraint.from_regex(pattern, "regex")) == expected
    assert accepted(Constraint.from_schema({"type": "string", "pattern": f"^{pattern}$"}, "schema"), '"{}"') == expected


def test_unicode_classes_accept_other_scripts(accepted):
    assert accepted(Constraint.from_regex(r"\p{L}", "regex")) == ["a", "é"]
    assert accepted(Constraint.from_regex(r"\p{Nd}", "regex")) == ["7", "\u0663", "\uff13", "\U0001ccf3"]
