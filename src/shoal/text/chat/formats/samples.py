"""Sample replies rendered through a chat template. What stands around their made-up words are the model's markers."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from shoal._errors import RequestError
from shoal.text.chat.formats.markers import common_suffix
from shoal.text.chat.template import render_source
from shoal.text.tokenizers.detokenizer import first_match

QUESTION, CONTENT, REASONING = "ZqQuestion", "ZqContent", "ZqReasoning"
TOOLS, KEYS, VALUES = ("zqtoola", "zqtoolb"), ("zqkeya", "zqkeyb"), ("ZqValueA", "ZqValueB")
IDS = ("zqcallida", "zqcallidb")  # Mistral's templates demand nine letters or digits

_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A key."} for key in KEYS},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in TOOLS
]


class TemplateSamples:
    """Each sample is the text after the user's question, and is empty if the template refuses it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], end_tokens: Collection[str]) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._end_tokens = [token for token in end_tokens if token]
        self._after_content = self.reply(CONTENT).partition(CONTENT)[2]

    def prompt(self, *, think: bool) -> str:
        return self._render([], think=think, generation_prompt=True)

    def reply(
        self, content: str = "", calls: Sequence[Mapping[str, Any]] = (), *, reasoning: str = "", is_past: bool = False
    ) -> str:
        """`calls` has the arguments of each call. A reply that `is_past` has another question after it."""
        thoughts = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        later = [{"role": "user", "content": "And then?"}] * is_past
        # Some templates demand a field for reasoning, and some join the arguments to their text as they are.
        for fields, encode in ((thoughts if reasoning else {}, dict), (thoughts, dict), (thoughts, json.dumps)):
            written = [
                {"id": IDS[at], "type": "function", "function": {"name": TOOLS[at], "arguments": encode(arguments)}}
                for at, arguments in enumerate(calls)
            ]
            message = {"role": "assistant", "content": content, **fields} | ({"tool_calls": written} if calls else {})
            if text := self._render([message, *later], think=True, generation_prompt=False):
                return text
        return ""

    def before_turn_end(self, tail: str) -> str:
        """The part of a sample's last text that the model writes before its end token."""
        if found := first_match(self._after_content, self._end_tokens):
            tail = tail.removesuffix(self._after_content[found[0] + len(found[1]) :])
        elif not first_match(tail, self._end_tokens):
            tail = tail.removesuffix(common_suffix(tail, self._after_content))
        found = first_match(tail, self._end_tokens)
        return (tail[: found[0]] if found else tail).rstrip()

    def _render(self, replies: Sequence[Mapping[str, Any]], *, think: bool, generation_prompt: bool) -> str:
        variables = {**self._special_tokens, "enable_thinking": think, "add_generation_prompt": generation_prompt}
        try:
            text = render_source(self._source, [{"role": "user", "content": QUESTION}, *replies], _TOOLS, variables)
        except RequestError:
            return ""
        return text.rpartition(QUESTION)[2]
