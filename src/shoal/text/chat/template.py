"""Renders a model's chat template."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from shoal._errors import RequestError, first_line
from shoal.text.chat.template_pool import TemplateLimitError, run_template
from shoal.text.tokenizers.vocabulary import TokenizerConfig

_runaways: set[str] = set()  # templates that broke the limits on a sample, and so are never run again


def check_template(source: str) -> None:
    is_valid, error = run_template(source, None)
    if not is_valid:
        raise RequestError(f"`chat_template` is not valid Jinja ({first_line(error)}); fix it", "chat_template")


def template_source(config: TokenizerConfig, *, tools: bool) -> str:
    source = (tools and config.templates.get("tool_use")) or config.templates.get("default")
    if not source:
        raise RequestError(
            "this model has no chat template; send it a plain prompt, use an instruct model, or set `chat_template`",
            "messages",
        )
    return source


def render_source(
    source: str,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
) -> str:
    """Render the template `source`. `variables` has the special tokens' names, and may set `add_generation_prompt`."""
    context: dict[str, Any] = {
        "documents": None,
        "add_generation_prompt": True,
        "date_string": datetime.now().strftime("%d %b %Y"),
    }
    context |= {**variables, "messages": messages, "tools": tools or variables.get("tools")}
    if source in _runaways:
        raise TemplateLimitError
    is_rendered, text = run_template(source, context)
    if not is_rendered:
        raise RequestError(f"the model's chat template refused these messages: {first_line(text)}", "messages")
    return text


def probe_source(
    source: str,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
) -> str | None:
    """Render a sample conversation to learn about a template. Returns None if the template refuses it."""
    try:
        return render_source(source, messages, tools, {"bos_token": "", "eos_token": "", **variables})
    except TemplateLimitError:
        _runaways.add(source)
    except RequestError:
        pass
    return None
