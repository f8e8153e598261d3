import pytest

import shoal
from shoal.text.constraints.constraint import Constraint
from shoal.text.constraints.matcher import GrammarCompiler

FIELDS = {
    "customer_name": {"type": "string"},
    "next_action": {"enum": ["issue_full_refund", "call_the_customer"]},
    "days_left": {"type": "integer"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


@pytest.fixture(scope="module")
def guessed(smol):
    """The text that is guessed after the start of an answer, up to a fork or free text."""
    vocabulary = shoal.Tokenizer.load(smol)._vocabulary
    grammars = GrammarCompiler(vocabulary, vocabulary.size)

    def guess(constraint, start):
        matcher, text = grammars.compile(constraint.continuing(start)), b""
        while not matcher.complete and (likely := matcher.likely_token()) and likely.kind != "fork":
            text += vocabulary.piece(likely.token)
            matcher.accept(likely.token)
            matcher.compute_mask()
        return text.decode()

    return guess


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("", '{"customer_name": "'),
        ('{"customer_name": "Ann",', ' "next_action": "'),
        ('{"customer_name": "Ann", "next_action": "i', 'ssue_full_refund", "days_left": '),
        ('{"customer_name":"Ann","next_action":"c', 'all_the_customer","days_left":'),
        ('{"customer_name": "A', ""),
    ],
)
def test_it_goes_through_optional_spaces_as_the_answer_has_written_them(guessed, start, expected):
    assert guessed(Constraint.from_schema(SCHEMA, "schema"), start) == expected


def test_it_guesses_the_fixed_text_of_other_grammars(guessed):
    assert guessed(Constraint.from_regex("Time:now,(yes|no) thanks", "regex"), "") == "Time:now,"
    grammar = Constraint.from_gbnf('root ::= ("positive" | "negative") " review"', "grammar")
    assert (guessed(grammar, ""), guessed(grammar, "n")) == ("", "egative review")
