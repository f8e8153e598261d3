from functools import cache

import pytest

from shoal._errors import RequestError
from shoal.text.chat.tools import Tool
from shoal.text.constraints.constraint import Constraint
from tests.support.chats.chat_formats import TEMPLATES, FormatBench

DIGITS = Constraint.from_regex("[0-9]+", "regex")
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}
PROPERTIES = {
    "a": {"type": "integer", "maximum": 9},
    "b": {"enum": ["x", "xy", 5]},
    "c": {"type": "string", "pattern": "^[a-c]+$|z", "maxLength": 3},
    "d": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    "e": {"$ref": "#/$defs/node"},
    "f": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
}
SCHEMA = {"properties": PROPERTIES, "required": ["a"], "additionalProperties": False, "$defs": {"node": NODE}}
TOOLS = [Tool("f", parameters=SCHEMA, strict=True), Tool("g")]
GOOD = [
    {"b": "xy", "c": "abc"},
    {"b": 5, "c": "-z-"},
    {"d": [True, False], "e": {"next": {}}},
    {"f": "2026-01-31"},
    {"f": None},
]
BAD = [
    {"a": 10},
    {"b": "y"},
    {"c": "abca"},
    {"c": "ad"},
    {"d": []},
    {"d": [1]},
    {"e": {"o": 1}},
    {"f": "May"},
    {"o": 1},
]

bench_for = cache(lambda name, special=True: FormatBench(TEMPLATES[name], special))
each_format = pytest.mark.parametrize(
    "bench", [(name, special) for name in TEMPLATES for special in (True, False)], indirect=True, ids=str
)


@pytest.fixture
def bench(request):
    return bench_for(*request.param)


@each_format
def test_a_forced_call_fits_its_schema(bench):
    plan = bench.plan(tools=TOOLS, requires_call=True)
    write = plan.format.syntax.calls.write
    assert [each for each in GOOD if not bench.accepts(plan, write([("f", {"a": 1} | each)]))] == []
    assert [each for each in BAD if bench.accepts(plan, write([("f", {"a": 1} | each)]))] == []
    assert not any(bench.accepts(plan, text) for text in ("Hi", write([("f", {})]), write([("g", {"a": 1})])))
    both = write([("g", {}), ("f", {"a": 1})])
    assert bench.accepts(plan, both) and bench.accepts(plan, "\n" + both.lstrip())
    assert not bench.accepts(bench.plan(tools=TOOLS, requires_call=True, parallel_calls=False), both)
    named = bench.plan(tools=TOOLS, named_tool="g")
    assert [bench.accepts(named, write([call])) for call in (("g", {}), ("f", {"a": 1}))] == [True, False]


@each_format
def test_reasoning_is_free_and_the_constraint_starts_where_it_ends(bench):
    syntax = bench.plan(tools=TOOLS).format.syntax
    good, bad = (syntax.calls.write([("f", {"a": value})]) for value in (1, "x"))
    start, reasoning = "".join(syntax.content_starts[:1]), syntax.reasoning
    free = "No digits, {or} </b>" + ("" if bench.special else bad)
    thought = free + reasoning.before_end + reasoning.end + reasoning.after_end
    for rendered, before in (("", ""), ("", reasoning.start + thought), (reasoning.start, thought)):
        for options, expected in (
            ({"content_constraint": DIGITS}, [False, False, True, False]),
            ({"tools": TOOLS}, [True, False, True, True]),
            ({"tools": TOOLS, "requires_call": True}, [True, False, False, False]),
            ({"tools": TOOLS, "content_constraint": DIGITS}, [True, False, True, False]),
        ):
            plan = bench.plan(rendered, **options)
            assert [bench.accepts(plan, before + text) for text in (good, bad, start + "12", start + "Hi")] == expected
        assert bench.parse(plan, before + start + "12") == (free if before else "", "12", [])
    assert not bench.accepts(bench.plan(reasoning.start, content_constraint=DIGITS), "12")


@pytest.mark.parametrize("name", ["hermes", "qwen3.5", "gemma4", "lfm2"])
@pytest.mark.parametrize(
    "schema", [{"type": "string", "pattern": "^(?!a)b"}, {"type": "string", "not": {"const": "a"}}]
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(name, schema):
    bench, parameters = bench_for(name), {"properties": {"x": schema}}
    plan = bench.plan(tools=[Tool("f", parameters=parameters)], requires_call=True)
    text = plan.format.syntax.calls.write([("f", {"x": "b"})])
    assert bench.accepts(plan, text)
    with pytest.raises(RequestError, match="tools"):
        bench.accepts(bench.plan(tools=[Tool("f", parameters=parameters, strict=True)]), text)


def test_open_reasoning_is_closed_in_the_prompt_only_when_none_is_wanted():
    bench = bench_for("qwen3.5")
    assert bench.plan("<think>\n", content_constraint=DIGITS).prompt_suffix == ""
    for options in ({"think": False}, {"thinking_budget": 0}, {"prefill": "1"}):
        plan = bench.plan("<think>\n", **options)
        assert (plan.prompt_suffix, plan.format.in_reasoning) == ("\n</think>\n\n", False)
    assert bench.plan(prefill="<think>So").format.in_reasoning
    assert (
        bench_for("harmony").plan("<|end|><|start|>assistant", prefill="1").prompt_suffix
        == "<|channel|>final<|message|>"
    )


@pytest.mark.parametrize("name", ["qwen3.5", "harmony"])
def test_a_constraint_continues_a_prefilled_answer(name):
    bench = bench_for(name)
    plan = bench.plan("<think>\n", content_constraint=Constraint.from_regex("ab", "regex"), prefill="a")
    assert [bench.accepts(plan, text) for text in ("b", "ab")] == [True, False]
