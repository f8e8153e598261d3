import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.replies import Reply, ReplyFormat, ReplyParser
from shoal.text.chat.tools import HERMES, LLAMA3, MISTRAL, MISTRAL_NAMED, Tool, call_grammar
from shoal.text.constraints.grammar import Constraint, GrammarCompiler
from tests.support.models import END, write_folder

TOOL_FORMATS = [HERMES, LLAMA3, MISTRAL, MISTRAL_NAMED]
TOOLS = [Tool("f", parameters={"properties": {"x": {"type": "integer"}}, "required": ["x"]}), Tool("g")]
F, G = '{"name": "f", "arguments": {"x": "}\\""}}', '{"arguments": {}, "name": "g"}'
BOTH = [("f", '{"x": "}\\""}'), ("g", "{}")]


def parse(text, tool_format=None, cuts=(), **options):
    parser, reply = ReplyParser(ReplyFormat(tool_format, frozenset("fg"), **options)), Reply()
    for start, stop in pairwise([0, *sorted(cuts), len(text)]):
        reply.add(parser.feed(text[start:stop]))
    reply.add(parser.feed("", last=True))
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.calls]


@pytest.mark.parametrize(
    ("tool_format", "text", "expected"),
    [
        (HERMES, f"On it.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", ("", "On it.", BOTH)),
        (HERMES, f"<think>\nHm.\n</think>\n\n<tool_call>{F}", ("Hm.", "", BOTH[:1])),
        (
            HERMES,
            'a <tool_call>{"name": "h", "arguments": {}}',
            ("", 'a <tool_call>{"name": "h", "arguments": {}}', []),
        ),
        (HERMES, "a <tool_call> b <tool", ("", "a <tool_call> b <tool", [])),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x', ("", "", [("f", '{"x')])),
        (LLAMA3, f"<|python_tag|>{F.replace('arguments', 'parameters')}; {G}", ("", "", BOTH)),
        (LLAMA3, '{"name": "Ann", "age": 3}', ("", '{"name": "Ann", "age": 3}', [])),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", ("", "", BOTH)),
        (MISTRAL_NAMED, '[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"x": "}\\""}[TOOL_CALLS]g[ARGS]{}', ("", "", BOTH)),
        (None, f" <tool_call>{F} <think>\n", ("", f" <tool_call>{F} <think>\n", [])),
        (None, "<think>unfinished", ("unfinished", "", [])),
    ],
)
def test_replies_are_split_whole_and_a_character_at_a_time(tool_format, text, expected):
    assert parse(text, tool_format) == parse(text, tool_format, range(len(text))) == expected


def test_reasoning_that_the_prompt_opened_and_a_limit_of_one_call():
    assert parse("Hm.</think>Yes", thinking=True) == ("Hm.", "Yes", [])
    assert parse(f"[TOOL_CALLS][{F}, {G}]", MISTRAL, parallel=False) == ("", "", BOTH[:1])


PIECES = [
    F,
    G,
    F[:30],
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "f[ARGS]",
    "<think>",
    "</think>",
    *'{}[]",; \na<',
]


@given(
    st.sampled_from([None, *TOOL_FORMATS]), st.lists(st.sampled_from(PIECES), max_size=10), st.sets(st.integers(0, 150))
)
def test_parsing_does_not_depend_on_the_chunking(tool_format, pieces, cuts):
    text = "".join(pieces)
    assert parse(text, tool_format) == parse(text, tool_format, cuts) == parse(text, tool_format, range(len(text)))


@given(
    st.sampled_from(TOOL_FORMATS),
    st.lists(st.tuples(st.sampled_from("fg"), st.dictionaries(st.text(), st.text() | st.integers())), min_size=1),
)
def test_written_calls_are_read_back(tool_format, calls):
    _, content, found = parse(tool_format.write(calls), tool_format, range(0, 200, 3))
    assert (content, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
def test_grammars_accept_only_well_formed_calls(tiny, tool_format):
    grammars = GrammarCompiler(shoal.Tokenizer.load(tiny)._vocabulary, 260)

    def accepts(text, parallel=True, optional=False, content_constraint=None):
        matcher = grammars.compile(
            call_grammar(
                tool_format, TOOLS, parallel=parallel, optional=optional, content_constraint=content_constraint
            )
        )
        return matcher.count_valid([*text.encode(), END]) == len(text) + 1

    good, bad = tool_format.write([("f", {"x": 1}), ("g", {})]), tool_format.write([("f", {"x": "1"})])
    assert [accepts(good), accepts(bad), accepts("Hi"), accepts(good, parallel=False)] == [True, False, False, False]
    assert [accepts(text, optional=True) for text in (good, bad, "Hi")] == [True, False, True]
    digits = Constraint.from_regex("[0-9]+", "regex")
    assert [accepts(text, optional=True, content_constraint=digits) for text in (good, "12", "Hi")] == [
        True,
        True,
        False,
    ]


HISTORY = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "tool_calls": [{"id": "call_1", "function": {"name": "f", "arguments": '{"x": 1}'}}]},
    {"role": "tool", "tool_call_id": "call_1", "content": "done"},
]


def prompt(tmp_path, template, **options):
    vocabulary = shoal.Tokenizer.load(write_folder(tmp_path, template=template))._vocabulary
    return Conversation(HISTORY, **options).prompt(vocabulary)


def test_open_reasoning_is_closed_before_a_constrained_reply(tmp_path):
    assert prompt(tmp_path, "<think>\n\n").reply.thinking is True
    assert (
        prompt(tmp_path, "<think>\n\n", content_constraint=Constraint.from_regex("a", "regex")).text
        == "<think>\n</think>\n\n"
    )
