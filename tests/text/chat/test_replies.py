import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.tool_calls import check
from shoal.text.chat.detection import detect_format
from shoal.text.chat.replies import ParsedReply, ReplyFormat, ReplyParser
from shoal.text.chat.syntax import LFM2
from shoal.text.chat.tools import Tool
from tests.support.chats.chat_formats import END_OF_TURN, TEMPLATES, FormatBench
from tests.support.models import CHATML

FORMATS = {name: detect_format(source, end_tokens=END_OF_TURN) for name, source in TEMPLATES.items()}
F, G = '{"name": "f", "arguments": {"x": "}\\""}}', '{"arguments": {}, "name": "g"}'
BOTH = [("f", '{"x": "}\\""}'), ("g", "{}")]
TYPES = {"s": {"type": "string"}, "n": {"$ref": "#/$defs/n"}, "u": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
TOOLS = {"f": {"properties": TYPES, "$defs": {"n": {"type": "integer"}}}, "g": {}}


def parse(text, name, cuts=(), **options):
    parser, reply = ReplyParser(ReplyFormat(FORMATS[name], TOOLS, **options)), ParsedReply()
    for start, stop in pairwise([0, *sorted(cuts), len(text)]):
        reply.add(parser.feed(text[start:stop]))
    reply.add(parser.feed("", last=True))
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.calls]


def tagged(**values):
    return "<tool_call>\n<function=f>\n" + "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_that_a_template_renders_are_read_back_and_fit_their_grammar(name):
    assert check(TEMPLATES[name]) == (True, True)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", f"On it.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", ("", "On it.", BOTH)),
        ("hermes", f"<think>\nHm.\n</think>\n\n<tool_call>{F}", ("Hm.", "", BOTH[:1])),
        ("hermes", f"<tool_call>{F}\n</tool", ("", "", BOTH[:1])),
        ("hermes", f'<tool_call>{F}</tool_call>\n<tool_call>\n{{"name": "g",', ("", "", BOTH[:1])),
        ("hermes", f"<tool_call>{F}</tool_call>\n<b>Done", ("", "<b>Done", BOTH[:1])),
        ("hermes", f"<think>{F}<tool_call>{F}</think>a", (f"{F}<tool_call>{F}", "a", [])),
        (
            "hermes",
            'a <tool_call>{"name": "h", "arguments": {}}',
            ("", 'a <tool_call>{"name": "h", "arguments": {}}', []),
        ),
        ("hermes", "a <tool_call> b <think> <tool", ("", "a <tool_call> b <think> <tool", [])),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x', ("", "", [("f", '{"x')])),
        ("hermes", '<tool_call>{"name": "g"}<tool_call>{"name": "g", "arguments": "{}"}', ("", "", BOTH[1:] * 2)),
        ("hermes", "<think>unfinished", ("unfinished", "", [])),
        ("llama3", f"<|python_tag|>{F.replace('arguments', 'parameters')}; {G}", ("", "", BOTH)),
        ("llama3", '{"name": "Ann", "age": 3}', ("", '{"name": "Ann", "age": 3}', [])),
        ("llama3", f"Like {F}", ("", f"Like {F}", [])),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", ("", "", BOTH)),
        ("ministral", '[THINK]a[/THINK][TOOL_CALLS]f[ARGS]{"x": "}\\""}[TOOL_CALLS]g[ARGS]{}', ("a", "", BOTH)),
        (
            "qwen3.5",
            tagged(s="007", n=3, u=12, z="[True]") + "</function>\n</tool_call>",
            ("", "", [("f", '{"s": "007", "n": 3, "u": "12", "z": [true]}')]),
        ),
        (
            "qwen3.5",
            tagged(s="\n a</parameter>b\n", u="null", n="many") + "</tool_call>",
            ("", "", [("f", '{"s": "\\n a</parameter>b\\n", "u": null, "n": "many"}')]),
        ),
        ("qwen3.5", tagged() + "<param", ("", "<param", [("f", "{")])),
        ("qwen3.5", tagged() + "<parameter=s>\nrm -rf /", ("", "", [("f", '{"s": "rm -rf /')])),
        ("glm", "<tool_call>g</tool_call><tool_call>gg</tool_call>", ("", "<tool_call>gg</tool_call>", BOTH[1:])),
        (
            "gemma4",
            '<|channel>thought\nHm<channel|><|tool_call>call:f{s:007,z:{a:[<|"|>\\n}<|"|>,null]}}<tool_call|>',
            ("Hm", "", [("f", '{"s": "007", "z": {"a": ["\\\\n}", null]}}')]),
        ),
        (
            "lfm2",
            r"""<|tool_call_start|>[f(s='it's\n\ud83d\ude00\d', z={"a": (None,)}), g()]<|tool_call_end|>Done""",
            ("", "Done", [("f", '{"s": "it\'s\\n😀\\\\d", "z": {"a": [null]}}'), BOTH[1]]),
        ),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>On it.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}",
            ("Hm", "On it.", BOTH[1:]),
        ),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
            ("Hm", "Yes", []),
        ),
    ],
)
def test_replies_are_split_whole_and_a_character_at_a_time(name, text, expected):
    assert parse(text, name) == parse(text, name, range(len(text))) == expected


def test_reasoning_that_the_prompt_opened_and_a_limit_of_one_call():
    assert parse("Hm.</think>Yes", "hermes", in_reasoning=True) == ("Hm.", "Yes", [])
    assert parse(f"[TOOL_CALLS][{F}, {G}]", "mistral", parallel=False) == ("", "", BOTH[:1])


def test_calls_are_text_when_no_tool_is_offered_and_think_is_read_under_any_template():
    bench = FormatBench(CHATML)
    assert bench.parse(bench.plan(), f"<think>a</think><tool_call>{F}") == ("a", f"<tool_call>{F}", [])
    assert bench.parse(bench.plan(tools=[Tool("g")]), f"<tool_call>{G}") == ("", "", [("g", {})])


def test_the_mark_of_a_turn_that_is_no_end_token_stays_out_of_the_answer():
    bench = FormatBench(TEMPLATES["hermes"].replace("<|im_end|>", "<|done|>"), special=False)
    assert bench.parse(bench.plan(), "Yes<|done|>") == ("", "Yes", [])


def test_a_template_that_renders_no_calls_has_no_format_unless_its_model_is_known_to():
    assert detect_format(CHATML).calls is None
    assert detect_format("List of tools: {{ tools }}" + CHATML).calls == LFM2


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_string_streams_as_it_is_written(name):
    text = FORMATS[name].calls.write([("f", {"s": "word " * 20 + "END"})])
    reply = ParsedReply()
    reply.add(ReplyParser(ReplyFormat(FORMATS[name], TOOLS)).feed(text.partition("END")[0]))
    assert reply.calls[0].arguments == '{"s": "' + "word " * 20


@given(st.sampled_from(list(FORMATS)), st.data())
def test_parsing_does_not_depend_on_the_chunking(name, data):
    syntax = FORMATS[name]
    whole = syntax.calls.write([("f", {"s": "a", "z": [1, {"b": "c"}]}), ("g", {})])
    pieces = [
        whole,
        whole[:30],
        whole[:-9],
        whole[25:],
        G,
        syntax.reasoning.start,
        syntax.reasoning.end,
        *"{}[]\"',; \na<\\",
    ]
    pieces += [*syntax.content_starts, *syntax.content_ends]
    text = "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=6)))
    cuts = data.draw(st.sets(st.integers(0, len(text))))
    assert parse(text, name) == parse(text, name, cuts) == parse(text, name, range(len(text)))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries({}, optional={"s": st.text(), "n": st.integers(), "z": st.lists(VALUES, max_size=2)})


@given(st.sampled_from(list(FORMATS)), st.lists(st.tuples(st.just("f"), ARGUMENTS), min_size=1, max_size=3))
def test_written_calls_are_read_back(name, calls):
    _, content, found = parse(FORMATS[name].calls.write(calls), name, range(0, 200, 3))
    assert (content, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)
