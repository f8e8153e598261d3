"""Small chat templates, each with the demands and blind spots of a real family's."""

from tests.support.models import CHATML

_END = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_LIST = "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
_CALL = '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}" + _CALL + "{% endfor %}<|im_end|>\n"


def _loop(check="", turn=_TURN):
    return "{% for m in messages %}" + check + turn + "{% endfor %}" + _END


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


TEMPLATES = {
    "no tools": CHATML,
    "anything": _LIST + _loop(),
    # Gemma 2
    "no system": _loop(
        _refuse("m.role != ['user', 'assistant'][loop.index0 % 2]"),
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n",
    ),
    # Qwen3.5
    "one system": _LIST
    + _refuse("not messages | selectattr('role', 'eq', 'user') | list")
    + _loop(_refuse("m.role == 'system' and not loop.first")),
    # SmolLM3
    "drops": "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
    + "{% for t in xml_tools %}{{ t | string }}{% endfor %}"
    + _loop(turn="{% if m.role != 'system' %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endif %}"),
    # Llama 3
    "one call": _LIST
    + _loop(
        _refuse("m.tool_calls and m.tool_calls | length > 1"),
        _TURN.replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}"),
    ),
    # Mistral
    "turns": _LIST
    + "{% set seen = namespace(turns=0) %}"
    + _loop(
        _refuse("m.role == 'system' and not loop.first")
        + _refuse("m.role == 'tool' and (m.tool_call_id | length != 9 or not m.name)")
        + "{% if m.role in ['user', 'assistant'] and not m.tool_calls %}"
        + _refuse("m.role != ['user', 'assistant'][seen.turns % 2]")
        + "{% set seen.turns = seen.turns + 1 %}{% endif %}"
    ),
    # gpt-oss
    "thinking": "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    + _loop(_refuse("m.content and m.thinking and m.tool_calls") + "{{ m.thinking }}"),
    # Functionary
    "json arguments": _LIST + _loop(turn=_TURN.replace("c.function.arguments | tojson", "'' + c.function.arguments")),
}
