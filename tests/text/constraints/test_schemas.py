import datetime
import enum
import json
import random
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from shoal._errors import RequestError
from shoal.text.constraints.constraint import Constraint, json_rule
from tests.support.chats.grammars import allowed, verdict, walk
from tests.support.models import END

# From Zod 4.6's toJSONSchema, and for the names that start with zod3 from zod-to-json-schema.
ZOD = json.loads((Path(__file__).parents[2] / "expected" / "zod-schemas.json").read_text())
Colour = enum.Enum("Colour", {"red": "red", "green": "green"})
ID = "123e4567-e89b-42d3-a456-426614174000"
LOOK_AHEAD = {"type": "string", "pattern": "^(?!a)"}


@pytest.fixture
def compiled(grammars):
    return lambda schema: grammars.compile(Constraint.from_schema(schema, "schema"))


def fits(matcher, value):
    return verdict(matcher, json.dumps(value, ensure_ascii=False)) == "accepted"


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (set[int], [2, 1], ["a"]),
        (set[Colour], ["green", "red"], ["red", "red"]),
        (Annotated[frozenset[Literal[1, 2, 3]], pydantic.Field(min_length=2)], [3, 1], [3]),
        (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}),
        (dict[Literal["a"], int], {"a": 1}, {"a": "b"}),
        (dict[Colour, set[Colour]], {"red": ["red"]}, {"blue": []}),
        (dict[uuid.UUID, int], {ID: 1}, {"a": 1}),
        (dict[datetime.date, int], {"2024-01-31": 1}, {"a": 1}),
        (dict[Annotated[str, pydantic.Field(min_length=2)], int], {"ab": 1}, {"a": 1}),
        (Path, "/a b", 1),
        (pydantic.UUID4, ID, ID.replace("-4", "-1")),
        (pydantic.SecretStr, "a", 1),
        (pydantic.IPvAnyAddress, "10.0.0.1", 1),
        (bytes, "a", 1),
        (Decimal, 1.5, None),
        (Annotated[float, pydantic.Field(le=1e308)], 1.5, "a"),
    ],
    ids=str,
)
def test_pydantic_types_are_enforced(compiled, kind, good, bad):
    adapter = pydantic.TypeAdapter(kind)
    adapter.validate_json(json.dumps(good))
    matcher = compiled(adapter.json_schema())
    assert fits(matcher, good) and not fits(matcher, bad)


@pytest.mark.parametrize("name", ZOD)
def test_zod_schemas_are_taken(compiled, name):
    assert fits(compiled(ZOD[name]["schema"]), ZOD[name]["valid"])


@pytest.mark.parametrize(
    "schema",
    [
        *(ZOD[name]["schema"] for name in ("password", "duration", "hostname", "partial_record", "never")),
        {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a.]{1,4}@b\.c$"},
        {"type": "string", "pattern": "^(?=.*1)[a1{]{3}}$"},
        {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]},
        *(
            {
                "type": "object",
                "properties": {key: {"const": 1} for key in "abc"},
                "additionalProperties": False,
                **more,
            }
            for more in (
                {"dependentRequired": {"a": ["c"]}},
                {"dependentSchemas": {"a": {"not": {"required": ["b"]}}}},
                {"oneOf": [{"required": ["a"]}, {"required": ["b", "c"]}]},
                {"propertyNames": {"enum": ["a", "d"]}},
            )
        ),
    ],
    ids=range(12),
)
def test_what_a_rewritten_schema_allows_fits_the_original(compiled, schema):
    matcher, rng = compiled(schema), random.Random(0)
    texts = [walk(matcher, rng, steps=300).decode(errors="ignore") for _ in range(12)]
    finished = [text for text in texts if verdict(matcher, text) == "accepted"]
    assert finished
    for text in finished:
        jsonschema.validate(json.loads(text), schema)


def test_a_reference_into_a_rewritten_part_keeps_its_meaning(compiled):
    properties = {
        "a/b": {"type": "object", "propertyNames": {"enum": ["k"]}, "additionalProperties": {"type": "integer"}},
        "value": {"$ref": "#/properties/a~1b/additionalProperties"},
        "key": {"$ref": "#/properties/a~1b/propertyNames"},
        "path": {"$ref": "#/components/0"},
    }
    matcher = compiled({"properties": properties, "components": [{"type": "string", "format": "path"}]})
    assert fits(matcher, {"a/b": {"k": 1}, "value": 2, "key": "k", "path": "/"})
    assert not any(fits(matcher, each) for each in ({"value": "a"}, {"key": "a"}, {"path": 1}))


def test_keywords_are_not_confused_with_properties_or_values(compiled):
    value = {"format": {"format": "x", "uniqueItems": True}, "not": 1}
    properties = {"format": {"const": value["format"]}, "not": {"type": "integer"}}
    matcher = compiled({"type": "object", "properties": properties, "additionalProperties": False})
    assert fits(matcher, value) and not fits(matcher, {"format": {}})


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        ({"type": "number", "minimum": 0, "maximum": 1}, "0."),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, "0."),
        ({"type": "number"}, "1.5e"),
        ({"type": "integer"}, "-1"),
        ({"type": "object"}, '{"a":[1'),
    ],
)
@pytest.mark.parametrize("favourites", [b"0123456789", b"9876543210"])
def test_the_digits_of_a_number_come_to_an_end(compiled, schema, start, favourites):
    matcher = compiled(schema)
    for byte in start.encode():
        matcher.accept(byte)
    written = []
    while digits := [each for each in favourites if each in allowed(matcher)]:
        drafted = matcher.copy().draft_masks(digits[:1], 60)[0]
        matcher.accept(digits[0])
        written.append(digits[0])
        assert drafted == matcher.compute_mask() and len(written) < 25
    assert {END, ord("]")} & set(allowed(matcher))


def test_digits_that_are_not_a_json_number_go_on(compiled, grammars):
    assert fits(compiled({"type": "string"}), "pi: 3." + "1" * 50)
    assert fits(compiled({"type": "string", "pattern": r"^id \d{40}$"}), "id " + "0" * 40)
    assert fits(compiled({"type": "number"}), -1.2345678901234567e-300)
    assert verdict(grammars.compile(Constraint.from_regex(r"\d+", "regex")), "1" * 50) == "accepted"


@pytest.mark.parametrize("required", [False, True])
def test_an_object_may_have_600_properties(compiled, required):
    names = [f"p{number}" for number in range(600)]
    matcher = compiled({"properties": {name: {"type": "integer"} for name in names}, "required": names * required})
    assert fits(matcher, dict.fromkeys(names if required else names[::299], 1))


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (LOOK_AHEAD, r"the regex \^\(\?!a\) is at fault: look-around"),
        ({"type": "string", "pattern": "^(?=a).b|c"}, "look-around"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "use anyOf"),
        ({"contains": {"const": 1}}, "contains"),
        ({"propertyNames": {"pattern": "^k", "minLength": 2}}, "propertyNames"),
        ({"required": [str(number) for number in range(2001)]}, "over 2,000 properties"),
        ({"$ref": "#/d/0", "d": {str(n): {"$ref": f"#/d/{n + 1}"} for n in range(8000)}}, "can't be enforced"),
    ],
    ids=range(7),
)
def test_what_cannot_be_enforced_is_refused_by_name(compiled, schema, reason):
    with pytest.raises(RequestError, match=reason):
        compiled(schema)


def test_a_grammar_that_fails_during_an_answer_is_the_fault_of_the_request(compiled):
    with pytest.raises(RequestError, match="schema can't be enforced on this answer") as caught:
        compiled({"type": "null"}).accept(ord("a"))
    assert caught.value.setting == "schema"


@pytest.mark.parametrize(
    "fault",
    [
        LOOK_AHEAD,
        {"not": {"const": 1}},
        {"$ref": "#/nowhere"},
        {"type": "str"},
        {"oneOf": [{}, {}]},
        {"minLength": "a"},
    ],
    ids=str,
)
def test_a_lenient_rule_leaves_free_only_what_it_cannot_enforce(grammars, fault):
    schema = {"type": "object", "properties": {"a": fault, "b": {"type": "integer"}}, "required": ["a", "b"]}
    matcher = grammars.compile(Constraint(f"start: {json_rule(schema, 'tools', lenient=True)}", "tools"))
    assert fits(matcher, {"a": "a", "b": 1})
    assert not fits(matcher, {"a": "a", "b": "b"}) and not fits(matcher, {"a": "a"})


@pytest.mark.parametrize("broken", [{"properties": 1}, {"required": 1}, {"maximum": float("nan")}, {"title": "\ud800"}])
def test_a_lenient_rule_is_never_refused(grammars, broken):
    rule = json_rule({"type": "object", **broken}, "tools", lenient=True)
    assert fits(grammars.compile(Constraint(f"start: {rule}", "tools")), {"a": 1})
