"""The expected texts are what Go's text/template gives, with the values that Ollama passes it."""

from datetime import date

import pytest

from shoal.checkpoints.locate import open_checkpoint
from shoal.checkpoints.ollama.templates import to_jinja
from shoal.text.chat.capabilities import can_think
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.detection import detect_format
from shoal.text.chat.template import render_source
from shoal.text.tokenizers.tokenizer import read_vocabulary
from tests.support.models import write_gguf
from tests.support.tiny_models import recorded
from tests.support.tiny_models.ollama_store import add_model, rewritten

ROLES = {"S": "system", "U": "user", "A": "assistant"}
SCHEMA = {"type": "object", "properties": {"n": {"type": ["integer", "null"]}, "k": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "f", "description": "D", "parameters": SCHEMA}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": {"n": 1}}}],
}
RESULT = {"role": "tool", "content": "R", "tool_call_id": "c"}


def chat(words):
    return [{"role": ROLES[word[0]], "content": word} for word in words.split()]


@pytest.mark.parametrize(
    ("source", "words", "expected"),
    [
        ("{{ range .Messages }}<{{ .Role }}>{{ .Content }}{{ end }}", "U1 U2 A", "<user>U1\n\nU2<assistant>A"),
        ('a \n{{- /* }} " */ -}}\n b {{ len .Messages -}} \n {% c #} \\n é', "U", "ab 1{% c #} \\n é"),
        ("{{ range $i, $_ := .Messages }}{{ eq (len (slice $.Messages $i)) 1 }} {{ end }}", "U A", "false true "),
        ("{{ $n := -1 }}{{ range $i, $m := .Messages }}{{ $n = $i }}{{ $n := 9 }}{{ end }}{{ $n }}", "U A U", "2"),
        (
            '{{ range .Messages }}{{ if eq .Role "x" "user" }}u{{ else if .Content }}{{ break }}{{ end }}{{ end }}',
            "U A U",
            "u",
        ),
        ("{{ with .System }}[{{ . }}]{{ else }}{{ (index .Messages 0).Content }}{{ end }}", "S1 U S2", "[S1\n\nS2]"),
        ("{{ with .System }}[{{ . }}]{{ else }}{{ (index .Messages 0).Content }}{{ end }}", "U", "U"),
        ('{{ len .Messages | printf "%v }}\\n%d" `"` }}{{ or .System "none" }}', "U", '" }}\n1none'),
        ("{{ range .Messages }}{{ .Content }}{{ end }}", "U{{1+1}}", "U{{1+1}}"),
        ("{{ if .System }}{{ .System }}|{{ end }}{{ .Prompt }}>{{ .Response }};", "S U1 A U2", "S|U1>A;U2>"),
        ("Q:{{ .Prompt }} A:", "U1 A1 U2", "Q:U1 A:A1Q:U2 A:"),
    ],
)
def test_a_go_template_renders_as_in_ollama(source, words, expected):
    assert render_source(to_jinja(source), chat(words), [], {}) == expected


def test_tools_calls_and_results():
    source = (
        "{{ range .Tools }}{{ range $k, $v := .Function.Parameters.Properties }}{{ $k }}: {{ $v | toTypeScriptType }};"
        "{{ end }}{{ end }}{{ range .Messages }}{{ .ToolName }}{{ range .ToolCalls }}{{ .Function }}{{ end }}{{ end }}"
    )
    expected = 'k: string;n: number | null;{"name":"f","arguments":{"n":1}}f'
    assert render_source(to_jinja(source), [CALL, RESULT], [TOOL], {}) == expected


def test_only_a_template_with_a_switch_can_think():
    source = to_jinja("{{ .Prompt }}{{ if .IsThinkSet }}/{{ .Think }}{{ end }}")
    texts = [render_source(source, chat("U"), [], each) for each in ({}, {"enable_thinking": False})]
    assert texts == ["U", "U/false"] and can_think(source) and not can_think(to_jinja("Q: {{ .Prompt }}"))


@pytest.mark.parametrize(
    "source", ["{{ if .A }}", "{{ end }}", "{{ $x }}", "{{ not }}", '{{ template "a" }}', "{{ (1 }}"]
)
def test_what_cannot_be_translated_is_refused(source):
    with pytest.raises(ValueError, match="it "):
        to_jinja(source)


def test_gemma4_gets_its_own_format(tmp_path):
    bare = rewritten(
        recorded.write_gguf(tmp_path / "m.gguf", "gemma4_e2b"),
        tmp_path / "bare",
        keys={"tokenizer.chat_template": None},
    )
    vocabulary = read_vocabulary(
        open_checkpoint(add_model(tmp_path, "gemma4/e2b", model=bare, template="{{ .Prompt }}"))
    )
    assert Conversation([*chat("S U"), CALL, RESULT, *chat("A U")], think=True).prompt(vocabulary).text == (
        "<|turn>system\n<|think|>\nS<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n<|tool_call>call:f{n:1}<tool_call|>"
        '<|tool_response>response:f{value:<|"|>R<|"|>}<tool_response|>A<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n'
    )
    syntax = detect_format(vocabulary.config.templates["default"], {}, frozenset({"<turn|>", "<|tool_response>"}))
    assert syntax.calls.write([("f", {"k": "v"})]) == '<|tool_call>call:f{k:<|"|>v<|"|>}<tool_call|>'
    assert syntax.reasoning.end.strip() == "<channel|>"


def test_yesterday_is_a_day_before_today():
    text = render_source(to_jinja("{{ currentDate }} {{ yesterdayDate }} {{ .Prompt }}"), chat("U"), [], {})
    today, yesterday = map(date.fromisoformat, text.split()[:2])
    assert (today - yesterday).days == 1


IM = "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
XML = "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("renderer", "opening", "call"),
    [
        (
            "glm-4.7",
            "[gMASK]<sop><|user|>U<|assistant|><think>",
            "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>",
        ),
        (
            "laguna",
            "<user>\nU\n</user>\n<assistant>\n</think>",
            "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
        ),
        ("lfm2-thinking", IM, "<|tool_call_start|>[f(n=1)]<|tool_call_end|>"),
        ("nemotron-3-nano", f"<|im_start|>system\n<|im_end|>\n{IM}<think>\n", XML),
        ("qwen3-coder", IM, XML),
        ("qwen3-vl-instruct", IM, '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'),
        ("qwen3.5", f"{IM}<think>\n", XML),
    ],
)
def test_a_model_that_ollama_renders_in_code_chats_in_its_familys_format(tiny, tmp_path, renderer, opening, call):
    bare = rewritten(write_gguf(tmp_path / "m.gguf", tiny), tmp_path / "bare", keys={"tokenizer.chat_template": None})
    manifest = add_model(tmp_path, "m/latest", model=bare, template="{{ .Prompt }}", renderer=renderer)
    vocabulary = read_vocabulary(open_checkpoint(manifest))
    assert Conversation(chat("U")).prompt(vocabulary).text.endswith(opening)
    assert call in Conversation([*chat("U"), CALL, RESULT]).prompt(vocabulary).text
    syntax = detect_format(vocabulary.config.templates["default"], {}, frozenset({"<|im_end|>", "</assistant>"}))
    assert syntax.calls.write([("f", {"n": 1})]).strip() == call
