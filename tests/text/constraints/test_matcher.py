import pytest

from shoal._errors import RequestError
from shoal.text.constraints.constraint import Constraint
from tests.support.chats.grammars import allowed, verdict
from tests.support.models import END

PROPERTIES = {"a b": {"type": "string"}, "n": {"type": "integer"}}
SCHEMA = Constraint.from_schema({"type": "object", "properties": PROPERTIES, "required": ["a b", "n"]}, "format")
REGEX = Constraint.from_regex("yes|no", "regex")


@pytest.mark.parametrize(
    ("constraint", "prefix", "rest"),
    [
        (SCHEMA, "{", '"a b": "", "n": 1}'),
        (SCHEMA, '{"a b": "é, ', 'x", "n": 1}'),
        (SCHEMA, '\n{\n  "a b" :  "\\"  x\\', 'n", "n": 1}'),
        (SCHEMA, '{\n  "a b": "",\n  "n": ', "1}"),
        (SCHEMA, " ", '{"a b": "", "n": 1}'),
        (SCHEMA, "Here it is:\n```json\n", '{"a b": "", "n": 1}'),
        (REGEX, "y", "es"),
        (REGEX, " y", "es"),
        (Constraint.from_gbnf('root ::= "(" root ")" | "x"', "grammar"), "((", "x))"),
        (Constraint.from_gbnf('root ::= <s> "ab"', "grammar"), "<s>a", "b"),
    ],
    ids=range(10),
)
def test_a_constraint_goes_on_from_a_prefilled_answer(grammars, constraint, prefix, rest):
    matcher = grammars.compile(constraint.continuing(prefix))
    assert verdict(matcher, rest) == "accepted"
    assert verdict(matcher, "") == "unfinished"


def test_only_an_end_token_follows_a_whole_answer(grammars):
    assert allowed(grammars.compile(REGEX.continuing("yes"))) == [END]


@pytest.mark.parametrize(("constraint", "prefix"), [(SCHEMA, '{"n": '), (SCHEMA, '\n{"a b": 1'), (REGEX, "yes!")])
def test_a_prefill_that_breaks_its_constraint_is_refused(grammars, constraint, prefix):
    with pytest.raises(RequestError, match=f"starts as {constraint.field} asks, and then breaks it"):
        grammars.compile(constraint.continuing(prefix))
