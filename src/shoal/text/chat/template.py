"""Renders a model's chat template as transformers does, in Jinja's sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shoal._errors import RequestError, first_line
from shoal.text.tokenizers.vocabulary import TokenizerConfig


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Its body is rendered unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's own `tojson`, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def _compile(source: str) -> Callable[..., str]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda pattern: datetime.now().strftime(pattern)
    )
    return environment.from_string(source).render


def check_template(source: str) -> None:
    try:
        _compile(source)
    except (jinja2.TemplateError, RecursionError) as error:
        raise RequestError(
            f"`chat_template` is not valid Jinja ({first_line(error)}); fix it", "chat_template"
        ) from None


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
    context = {"documents": None, "add_generation_prompt": True, "date_string": datetime.now().strftime("%d %b %Y")}
    try:
        return _compile(source)({**context, **variables}, messages=messages, tools=tools or variables.get("tools"))
    except Exception as error:  # a template is a program, and can fail in any way
        raise RequestError(
            f"the model's chat template refused these messages: {first_line(error)}", "messages"
        ) from None


def probe_source(
    source: str,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
) -> str | None:
    """Render a sample conversation to learn about a template. Returns None if the template refuses it."""
    try:
        return render_source(source, messages, tools, {"bos_token": "", "eos_token": "", **variables})
    except RequestError:
        return None
