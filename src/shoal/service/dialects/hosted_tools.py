"""Renders what another provider's own tools left in a history, so that the conversation can go on with Shoal.

Each becomes a call of a plain function or its result. The model reads them, and is not offered those tools.
"""

import json
from collections.abc import Mapping
from typing import Any

# Fields that only the provider's bookkeeping needs.
_BOOKKEEPING = {"type", "id", "call_id", "caller", "created_by", "container_id", "execution", "fingerprint", "status"}

# The input items of OpenAI's Responses, by type.
_CALLS = ("shell_call", "local_shell_call", "apply_patch_call", "computer_call", "clock_call", "program")
_OUTPUTS = tuple(f"{call}_output" for call in _CALLS)
# A call that OpenAI ran is one item, with its result in these fields.
_FINISHED_CALLS = {
    "web_search_call": ("results",),
    "file_search_call": ("results",),
    "code_interpreter_call": ("outputs",),
    "mcp_call": ("output", "error"),
    "image_generation_call": ("result", "error"),
}
_NOTES = ("compaction", "current_time_reminder")
_PASSED_OVER = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "reasoning_deadline")
HOSTED_ITEMS = (*_CALLS, *_OUTPUTS, *_FINISHED_CALLS, *_NOTES, *_PASSED_OVER)


def as_text(value: Any) -> str:
    """A tool's result as JSON, without what is encrypted or in base64. A text stays as it is."""
    return value if isinstance(value, str) else json.dumps(_readable(value), ensure_ascii=False)


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    hidden = ("cache_control", "data") if value.get("type") == "base64" else ("cache_control",)
    shown = (key for key in value if value[key] is not None and key not in hidden and not key.startswith("encrypted_"))
    return {key: _readable(value[key]) for key in shown}


def plain_items(item: Mapping[str, Any]) -> list[dict[str, Any]]:
    """One of `HOSTED_ITEMS`, as Responses' messages, function calls and their outputs."""
    kind, call_id = item["type"], str(item.get("call_id") or item.get("id") or "")
    if kind in _PASSED_OVER:
        return []
    if kind in _NOTES:
        lost = "An earlier part of this conversation was compacted, and its summary can't be read here."
        note = lost if kind == "compaction" else f"The time is {item.get('current_time')}."
        return [{"role": "developer", "content": note}]
    result = {"type": "function_call_output", "call_id": call_id}
    if kind in _OUTPUTS:
        return [result | {"output": _output(item, ("output", "result"))}]
    result_fields = _FINISHED_CALLS.get(kind, ())
    given = _readable({key: value for key, value in item.items() if key not in (*_BOOKKEEPING, *result_fields)})
    name, arguments = kind.removesuffix("_call"), given.get("action", given.get("operation"))
    if kind == "mcp_call":
        name, arguments = str(given.get("name")), as_text(given.get("arguments", {}))
    elif not isinstance(arguments, dict):
        arguments = given
    call = {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
    return [call, result | {"output": _output(item, result_fields)}] if result_fields else [call]


def _output(item: Mapping[str, Any], fields: tuple[str, ...]) -> str | list[dict[str, Any]]:
    match item:
        case {"type": "computer_call_output", "output": dict(screenshot)}:
            return [screenshot | {"type": "input_image"}]
        case {"type": "image_generation_call", "result": str()}:
            return "A picture was generated."
    text, status = "\n".join(as_text(item[name]) for name in fields if item.get(name)), item.get("status")
    return f"Error: {text}" if status == "failed" else text or str(status or "")
