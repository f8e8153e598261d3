"""A chat template for a model of Ollama's whose GGUF file has none."""

import logging

from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.ollama import store
from shoal.checkpoints.ollama.go_template import to_jinja

log = logging.getLogger(__name__)

# Ollama renders Gemma 4 in its own code. A call's results stand inside the model's turn, which then goes on.
_GEMMA4 = """
{% macro value(v, is_schema=false) %}
{% if v is mapping %}{{ '{' }}{% for key, item in v | dictsort %}{{ ',' if not loop.first }}{{ key }}:
{{- value(item | upper if is_schema and key == 'type' and item is string else item, is_schema) }}{% endfor %}{{ '}' }}
{%- elif v is string %}<|"|>{{ v }}<|"|>
{%- elif v is iterable %}[{% for item in v %}{{ ',' if not loop.first }}{{ value(item, is_schema) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}
{% endmacro %}
{% set has_system = messages[0].role == 'system' %}
{% set state = namespace(in_turn=false, last_user=-1, calls={}) %}
{% for m in messages %}{% if m.role == 'user' %}{% set state.last_user = loop.index0 %}{% endif %}{% endfor %}
{% if has_system or tools or enable_thinking %}
<|turn>system
{{ '<|think|>\\n' if enable_thinking }}{{ messages[0].content | trim if has_system }}
{%- for tool in tools or [] %}<|tool>declaration:{{ tool.function.name }}
{{- value({'description': tool.function.description, 'parameters': tool.function.parameters}, true) }}<tool|>
{%- endfor %}<turn|>
{% endif %}
{% for m in messages %}
{% if m.role == 'tool' %}
<|tool_response>response:{{ state.calls.get(m.tool_call_id, m.name) }}{{ value({'value': m.content}) }}<tool_response|>
{%- elif not (loop.first and has_system) %}
{% if state.in_turn and m.role != 'assistant' %}<turn|>
{% endif %}
{% if not (state.in_turn and m.role == 'assistant') %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}
{% endif %}
{% if m.reasoning_content and loop.index0 > state.last_user %}<|channel>thought
{{ m.reasoning_content }}
<channel|>{% endif %}
{{ m.content | trim }}
{%- for call in m.tool_calls or [] %}
{% set state.calls = dict(state.calls, **{call.id or '': call.function.name}) %}
<|tool_call>call:{{ call.function.name }}{{ value(call.function.arguments) }}<tool_call|>
{%- endfor %}
{% set state.in_turn = true if m.tool_calls else false %}
{% if not state.in_turn %}<turn|>
{% elif loop.last %}<|tool_response>{% endif %}
{% endif %}
{% endfor %}
{% if add_generation_prompt and not state.in_turn %}<|turn>model
{{ '<|channel>thought\\n<channel|>' if IS_LARGE and not enable_thinking }}{% endif %}
""".strip()


def template_for(checkpoint: Checkpoint, *, adds_bos: bool) -> str | None:
    """Jinja. Ollama's templates leave BOS to the tokenizer, and a Jinja one must write it."""
    start, metadata = "{{ bos_token }}" * adds_bos, checkpoint.metadata
    if metadata.get("general.architecture") == "gemma4" and store.is_manifest(checkpoint.path):
        # All but E2B and E4B, which alone have embeddings for each layer, skip reasoning with an empty block.
        is_large = not metadata.get("gemma4.embedding_length_per_layer_input")
        return start + _GEMMA4.replace("IS_LARGE", str(is_large))
    # A model that has no format, or whose format is in Ollama's code, has this one.
    if checkpoint.preset.go_template.strip() in ("", "{{ .Prompt }}"):
        return None
    try:
        return start + to_jinja(checkpoint.preset.go_template)
    except ValueError as error:
        log.warning("the TEMPLATE of %s can't be read, since %s; chats need --chat-template", checkpoint.path, error)
        return None
