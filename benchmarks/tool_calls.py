"""Renders tool calls through every chat template in a folder, and counts the templates whose calls are read back.

python -m benchmarks.tool_calls llama.cpp/models/templates
"""

import json
import sys
from pathlib import Path

from jinja2 import TemplateError

from shoal.text.chat.markers import common_prefix
from shoal.text.chat.template_worker import _compile
from shoal.text.chat.tools import Tool
from shoal.text.tokenizers.detokenizer import first_match
from tests.support.chats.chat_formats import FormatBench

# A template doesn't say which token ends its model's turn. It is the first of these that the template has.
END_TOKENS = (
    "<|call|> <|calls|> <|eom_id|>,<|eot_id|> <|tool_response>,<turn|> <|content_model_end_sampling|> <|eot|> "
    "<|end_of_msg|> <|ifm|im_end|> <|im_end|> <|eot_id|> <|END_OF_TURN_TOKEN|> <seed:eos> <end_of_sentence> [e~[ "
    "<SPECIAL_12> <\uff5cend▁of▁sentence\uff5c> <|end_of_text|> <|role_end|> </assistant> <sep> <|end|>"
)
_TYPES = {"code": "string", "days": "integer", "hot": "boolean", "note": "string", "stops": "array"}
_PROPERTIES = {key: {"type": kind, "description": key} for key, kind in _TYPES.items()}
_PROPERTIES["stops"]["items"] = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    Tool("plan_trip", "Plans a trip.", {"type": "object", "properties": _PROPERTIES, "required": ["code"]}, True),
    Tool("get_time", "Tells the time.", {"type": "object", "properties": {}, "required": []}, True),
]
ARGUMENTS = {"code": "007", "days": 3, "hot": True, "note": "Zoë: a < b,\n  {c}", "stops": [{"city": "Oslo"}]}
CALLS = [("plan_trip", ARGUMENTS), ("get_time", {})]
QUESTION = {"role": "user", "content": "Plan it."}


def written_calls(bench: FormatBench, calls: list) -> tuple[str, str] | None:
    """The prompt, and the text after it in which the template writes the calls. None if it doesn't."""

    def render(*replies: dict) -> str:
        return _compile(bench.source).render(
            {**bench.vocabulary.config.special_tokens, "enable_thinking": True},
            messages=[QUESTION, *replies],
            tools=[tool.for_template() for tool in TOOLS],
            add_generation_prompt=not replies,
        )

    for fields, encode in (({}, dict), ({"reasoning_content": ""}, dict), ({}, json.dumps)):
        listed = [
            {"id": f"call0000{at}", "type": "function", "function": {"name": name, "arguments": encode(arguments)}}
            for at, (name, arguments) in enumerate(calls)
        ]
        try:
            prompt, whole = render(), render({"role": "assistant", "content": "", "tool_calls": listed, **fields})
            answered = render({"role": "assistant", "content": "Done.", **fields})
        except (TemplateError, TypeError):
            continue
        prompt, whole, answered = (text.rpartition(QUESTION["content"])[2] for text in (prompt, whole, answered))
        if not all(name in whole for name, _ in calls):
            return None
        if not whole.startswith(prompt):  # the prompt has more than a past turn does, such as an opened <think>
            prompt = max(common_prefix(prompt, whole), common_prefix(answered, whole), key=len)
        text = whole[len(prompt) :]
        end = first_match(text, [*bench.ends, "<|START_OF_TURN_TOKEN|>"])  # Command R+'s leaves the turn unended
        return prompt, text[: end and end[0]].rstrip()
    return None


def check(source: str) -> tuple[bool, bool] | None:
    """Whether calls are read back in pieces of every size, and whether the grammars for them accept them."""
    named = next((each for each in END_TOKENS.split() if each.split(",")[0] in source), "</s>")
    ends = frozenset({*named.split(","), "</s>"})
    reads = enforces = True
    for bench in (FormatBench(source, special, ends) for special in (True, False)):
        for calls in (CALLS[:1], CALLS[1:], CALLS):
            if not (written := written_calls(bench, calls)):
                if calls == CALLS[:1]:
                    return None
                continue  # the template takes one call a turn
            prompt, text = written
            plan = bench.plan(prompt, tools=TOOLS)
            sizes = range(1, len(text) + 1) if bench.special and calls == CALLS[:1] else (1, 7, None)
            reads &= all(bench.parse(plan, text, size) == ("", "", calls) for size in sizes)
            for each in (plan, bench.plan(prompt, tools=TOOLS, requires_call=True)):
                enforces &= bench.accepts(each, text)
    return reads, enforces


def main(folder: Path) -> None:
    results = {path.stem: check(path.read_text()) for path in sorted(folder.glob("*.jinja"))}
    checked = {name: result for name, result in results.items() if result}
    print(f"{len(checked)} of {len(results)} templates render tool calls")
    for column, what in enumerate(("are read back", "are accepted by their grammars")):
        failed = [name for name, result in checked.items() if not result[column]]
        print(f"{len(checked) - len(failed)} of {len(checked)} {what}; not: {', '.join(failed) or 'none'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
