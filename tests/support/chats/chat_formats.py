"""Small chat templates in the shapes that real ones have, and the means to try any template with no model."""

import json
import re
from dataclasses import dataclass

import tokenizers

from shoal.text.chat.replies import ParsedReply, ReplyParser
from shoal.text.chat.reply_plan import ReplyOptions, plan_reply
from shoal.text.constraints.matcher import GrammarCompiler
from shoal.text.tokenizers.detokenizer import Detokenizer
from shoal.text.tokenizers.vocabulary import TokenizerConfig, Vocabulary
from tests.support.chats.grammars import count_valid
from tests.support.models import _tokenizer

END_OF_TURN = frozenset({"<|im_end|>"})
_TAG = re.compile(r"""<\|"\|>|<[^<>\s"'{}%=~+]+>|\[/?[A-Z_]{4,}\]""")


def _template(calls, reasoning=("<think>\n", "\n</think>\n\n"), opens=False, macros=""):
    start, end = map(json.dumps, reasoning)
    return (
        macros + "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        f"{{% if m.reasoning_content %}}{{{{ {start} + m.reasoning_content + {end} }}}}{{% endif %}}"
        "{{ m.content }}{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
        f"{calls}{{% endif %}}<|im_end|>{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\n"
        f"{{% if enable_thinking is false %}}{{{{ {start} + {end} }}}}{{% elif {opens} %}}{{{{ {start} }}}}"
        "{% endif %}{% endif %}"
    )


def _each(items, body, separator=""):
    return f"{{% for {items} %}}{{{{ '' if loop.first else {separator!r} }}}}{body}{{% endfor %}}"


_CALLS, _ITEMS, _BARE = "c in calls", "k, v in c.arguments.items()", "{{ v if v is string else v | tojson }}"
_OBJECT = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}'
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    + _each("k, each in v | dictsort", "{{ k }}:{{ value(each) }}", ",")
    + "}{% elif v is iterable %}["
    + _each("each in v", "{{ value(each) }}", ",")
    + "]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_PARAMETERS = _each(_ITEMS, f"<parameter={{{{ k }}}}>\n{_BARE}\n</parameter>\n")
TEMPLATES = {
    "hermes": _template(_each(_CALLS, f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n")),
    "qwen3.5": _template(
        _each(_CALLS, f"<tool_call>\n<function={{{{ c.name }}}}>\n{_PARAMETERS}</function>\n</tool_call>", "\n"),
        opens=True,
    ),
    "glm": _template(
        _each(
            _CALLS,
            "<tool_call>{{ c.name }}"
            + _each(_ITEMS, f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_BARE}</arg_value>")
            + "</tool_call>",
        ),
        ("<think>", "</think>"),
        opens=True,
    ),
    "gemma4": _template(
        _each(_CALLS, "<|tool_call>call:{{ c.name }}{{ value(c.arguments) }}<tool_call|>"),
        ("<|channel>thought\n", "\n<channel|>"),
        macros=_GEMMA_VALUE,
    ),
    "lfm2": _template(
        "<|tool_call_start|>["
        + _each(_CALLS, "{{ c.name }}(" + _each(_ITEMS, "{{ k }}={{ '%r' % (v,) }}", ", ") + ")", ", ")
        + "]<|tool_call_end|>"
    ),
    "ministral": _template(
        _each(_CALLS, "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"), ("[THINK]", "[/THINK]")
    ),
    "mistral": _template("[TOOL_CALLS][" + _each(_CALLS, _OBJECT, ", ") + "]"),
    "llama3": _template(_each(_CALLS, _OBJECT.replace('"arguments"', '"parameters"'), "; ")),
    "unlisted": _template(
        "<go>"
        + _each(
            _CALLS,
            '<do tool="{{ c.name }}" n="{{ loop.index }}">'
            + _each(_ITEMS, f'<with key="{{{{ k }}}}" text="{{{{ v is string }}}}">{_BARE}</with>')
            + "</do>",
        )
        + "<stop>",
        ("<|ponder|>", "<|so|>"),
    ),
    "harmony": (
        "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}{% if m.reasoning_content %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|>{% endif %}"
        "{% for c in m.tool_calls %}<|start|>assistant to=functions.{{ c.function.name }}<|channel|>commentary json"
        "<|message|>{{ c.function.arguments | tojson }}{{ '<|im_end|>' if loop.last else '<|end|>' }}{% else %}"
        "<|start|>{{ m.role }}{{ '<|channel|>final' * (m.role == 'assistant') }}<|message|>{{ m.content }}"
        "{{ '<|im_end|>' if m.role == 'assistant' else '<|end|>' }}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|constrain|> #}"
    ),
}


@dataclass
class FormatBench:
    """A template with a tokenizer of single bytes, in which its tags are special tokens or else are spelled out."""

    source: str
    special: bool = True
    ends: frozenset = END_OF_TURN

    def __post_init__(self):
        described = _tokenizer(False)
        ids = described["model"]["vocab"]
        for tag in sorted({*(_TAG.findall(self.source) if self.special else ()), *self.ends} - ids.keys()):
            ids[tag] = len(ids)
            described["added_tokens"].append(described["added_tokens"][0] | {"id": ids[tag], "content": tag})
        tokenizer, ends = tokenizers.Tokenizer.from_str(json.dumps(described)), frozenset(map(ids.get, self.ends))
        config = TokenizerConfig(ends, {"bos_token": "<s>", "eos_token": "</s>"}, {"default": self.source})
        self.vocabulary = Vocabulary(tokenizer, config)
        self._grammars = GrammarCompiler(self.vocabulary, self.vocabulary.size)

    def plan(self, rendered="", **options):
        return plan_reply(self.vocabulary, self.source, rendered, ReplyOptions(**options))

    def parse(self, plan, text, size=None):
        """The reasoning, content and calls of a text, detokenised and then read in pieces of `size`."""
        detokenizer = Detokenizer(self.vocabulary, kept=plan.format.marker_tokens)
        text = "".join(map(detokenizer.add, self.vocabulary.encode(text, add_special=False)))
        parser, reply, size = ReplyParser(plan.format), ParsedReply(), size or len(text) or 1
        for start in range(0, len(text), size):
            reply.add(parser.feed(text[start : start + size]))
        reply.add(parser.feed("", last=True))
        return reply.reasoning, reply.content, [(call.name, call.parsed()) for call in reply.calls]

    def accepts(self, plan, text):
        tokens = [*self.vocabulary.encode(text, add_special=False), min(self.vocabulary.end_tokens)]
        return count_valid(self._grammars.compile(plan.constraint), tokens) == len(tokens)
