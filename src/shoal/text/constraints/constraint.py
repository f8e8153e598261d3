"""A constraint on generated text: a JSON schema, a regex or GBNF, as a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import llguidance

from shoal._errors import RequestError, first_line
from shoal.text.constraints import deep_stack
from shoal.text.constraints.gbnf import GbnfError, to_lark
from shoal.text.constraints.schemas import SchemaTooLargeError, rewrite_schema

_MAX_GRAMMAR_BYTES = 256 << 10  # of a grammar as a request sends it
_MAX_LARK_BYTES = 4 << 20  # after translation, or after it is combined with others

# JSON may have at most one space, after a comma or a colon. Otherwise a model could write whitespace for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# llguidance's defaults are too low for 600 optional properties, and for a grammar whose lexemes are single characters.
PARSER_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000,
    step_max_items=5_000_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=5_000_000,
    verbose_errors=False,
)
_VLLM_HINTS = ("disable_fallback", "disable_any_whitespace", "whitespace_pattern")
_LARK = re.compile(r"^[ \t]*(?:%llguidance\b|start[ \t]*:(?!:=))", re.MULTILINE)


@dataclass(frozen=True)
class Constraint:
    lark: str
    field: str  # of the request, for errors to name
    prefix: str = ""  # the start of the answer, which is already in the prompt

    def __post_init__(self) -> None:
        _check_size(self.lark, self.field, _MAX_LARK_BYTES)

    def continuing(self, prefix: str) -> "Constraint":
        _check_size(prefix, "messages", _MAX_LARK_BYTES)
        return replace(self, prefix=prefix)

    @property
    def rule(self) -> str:
        """The whole grammar as one Lark expression, to use inside another grammar."""
        return f"%lark {{\n{self.lark}\n}}"

    @staticmethod
    def from_schema(schema: Mapping[str, Any], field: str) -> "Constraint":
        return Constraint(f"start: {json_rule(schema, field)}", field)

    @staticmethod
    def from_regex(pattern: str, field: str) -> "Constraint":
        _check_size(pattern, field)
        # \d and \w match only ASCII, as in a schema's `pattern`. By default llguidance matches all of Unicode.
        escaped = llguidance.regex_to_lark(pattern, use_ascii="dw")
        return Constraint(f"start: /{escaped}/" if pattern else 'start: ""', field)

    @staticmethod
    def from_gbnf(grammar: str, field: str) -> "Constraint":
        _check_size(grammar, field)
        try:
            return Constraint(to_lark(grammar), field)
        except GbnfError as error:
            if _LARK.search(grammar):
                return Constraint(grammar, field)
            raise RequestError(f"{field} is not a valid GBNF grammar: {error}", field) from None

    @staticmethod
    def from_structured_outputs(given: Mapping[str, Any]) -> "Constraint":
        """vLLM's form. Its settings for whitespace and for fallbacks change no valid answer, and are ignored."""
        field = "structured_outputs"
        kinds = [
            (name, value)
            for name, value in given.items()
            if value is not None and value is not False and name not in _VLLM_HINTS
        ]
        match kinds:
            case [("json", Mapping() as schema)]:
                return Constraint.from_schema(schema, field)
            case [("json", str(text))]:
                with suppress(ValueError, RecursionError):
                    if isinstance(parsed := json.loads(text), dict):
                        return Constraint.from_schema(parsed, field)
            case [("json_object", True)]:
                return Constraint.from_schema({"type": "object"}, field)
            case [("regex", str(pattern))]:
                return Constraint.from_regex(pattern, field)
            case [("grammar", str(grammar))]:
                return Constraint.from_gbnf(grammar, field)
            case [("choice", [*choices])] if choices and all(isinstance(each, str) for each in choices):
                texts = " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)
                _check_size(texts, field)
                return Constraint(f"start: {texts}", field)
        raise RequestError(
            f"{field} has {', '.join(str(name) for name, _ in kinds) or 'nothing':.120}; give it one of json (a "
            "schema), regex, choice (a list of texts), grammar, or json_object: true",
            field,
        )


def _check_size(text: str, field: str, limit: int = _MAX_GRAMMAR_BYTES) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise RequestError(f"{field} has an unpaired surrogate; send valid Unicode", field) from None
    if size > limit:
        raise RequestError(f"{field} is larger than the limit of {limit:,} bytes; simplify it", field)


def json_rule(schema: Mapping[str, Any], field: str, *, lenient: bool = False) -> str:
    """The Lark expression for JSON that fits a schema. If `lenient`, whatever can't be enforced is ignored."""
    if not lenient:
        return _json_rule(schema, field, lenient=False)
    for looser in _loosened(schema, field):
        if rule := _valid_rule(looser, field):
            return rule
    return _json_rule({"type": "object"} if schema.get("type") == "object" else {}, field, lenient=False)


def _loosened(schema: Mapping[str, Any], field: str) -> Iterator[Mapping[str, Any]]:
    """The schema; then a copy whose invalid properties allow any value; then that copy's properties alone."""
    yield schema
    if isinstance(properties := schema.get("properties"), Mapping):
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        kept = {
            name: each if _valid_rule({**shared, "allOf": [each]}, field) else True for name, each in properties.items()
        }
        yield {**schema, "properties": kept}
        yield {**shared, "type": "object", "properties": kept}


def _valid_rule(schema: Mapping[str, Any], field: str) -> str | None:
    with suppress(RequestError):
        rule = _json_rule(schema, field, lenient=True)
        if not deep_stack.call(lambda: llguidance.LLMatcher.validate_grammar(f"start: {rule}", limits=PARSER_LIMITS)):
            return rule
    return None


def _json_rule(schema: Mapping[str, Any], field: str, *, lenient: bool) -> str:
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        _check_size(text, field)
        rewritten = rewrite_schema(json.loads(text), lenient=lenient)
        # The schema's own `x-guidance` could switch checks off.
        return "%json " + json.dumps(rewritten | {"x-guidance": _JSON_OPTIONS})
    except RequestError:
        raise
    except SchemaTooLargeError as error:
        raise RequestError(f"{field} {error}", field) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} is not a JSON schema: {first_line(error)}", field) from None
