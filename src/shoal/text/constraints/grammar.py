"""Constraints on generated text, enforced by llguidance."""

import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import llguidance

from shoal._errors import RequestError, first_line
from shoal.text.constraints import deep_stack, prefill, schemas
from shoal.text.constraints.digits import DigitLimit
from shoal.text.constraints.gbnf import tokens
from shoal.text.constraints.gbnf.lark import to_lark
from shoal.text.constraints.gbnf.parser import GbnfError
from shoal.text.constraints.matcher import Matcher, explain
from shoal.text.tokenizers.vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 256 << 10  # as a request gives it
_MAX_LARK_BYTES = 4 << 20  # once translated, or joined with others

# At most one space, after a comma or a colon. With no bound a model can pad for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forced tokens come from tokenising fixed text alone, where SentencePiece adds a space that the grammar then rejects.
_PREAMBLE = '%llguidance {"no_forcing": true}\n'
# llguidance's defaults are too low for 600 optional properties, and for a grammar whose lexemes are single characters.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000,
    step_max_items=5_000_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=5_000_000,
    verbose_errors=False,
)
_LARK = re.compile(r"^[ \t]*(?:%llguidance\b|start[ \t]*:(?!:=))", re.MULTILINE)


@dataclass(frozen=True)
class Constraint:
    """A grammar in llguidance's Lark syntax, with the request field that errors should name."""

    lark: str
    field: str
    prefix: str = ""  # the start of the answer, which is in the prompt already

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
        # Digits and word characters are ASCII, as in a schema's `pattern`. llguidance's default is every script's.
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


def _check_size(text: str, field: str, limit: int = MAX_GRAMMAR_BYTES) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise RequestError(f"{field} has an unpaired surrogate; send valid Unicode", field) from None
    if size > limit:
        raise RequestError(f"{field} is larger than the limit of {limit:,} bytes; simplify it", field)


def json_rule(schema: Mapping[str, Any], field: str, *, lenient: bool = False) -> str:
    """The Lark expression for JSON that fits a schema. If `lenient`, whatever can't be enforced is left free."""
    if not lenient:
        return _json_rule(schema, field, lenient=False)
    for looser in _loosened(schema, field):
        if rule := _valid_rule(looser, field):
            return rule
    return _json_rule({"type": "object"} if schema.get("type") == "object" else {}, field, lenient=False)


def _loosened(schema: Mapping[str, Any], field: str) -> Iterator[Mapping[str, Any]]:
    """The schema; then with the properties that are at fault left free; then with only its properties' names."""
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
        if not deep_stack.call(lambda: llguidance.LLMatcher.validate_grammar(f"start: {rule}", limits=_LIMITS)):
            return rule
    return None


def _json_rule(schema: Mapping[str, Any], field: str, *, lenient: bool) -> str:
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        _check_size(text, field)
        rewritten = schemas.rewrite(json.loads(text), lenient=lenient)
        # The schema's own `x-guidance` could switch checks off.
        return "%json " + json.dumps(rewritten | {"x-guidance": _JSON_OPTIONS})
    except RequestError:
        raise
    except schemas.TooLargeError as error:
        raise RequestError(f"{field} {error}", field) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} is not a JSON schema: {first_line(error)}", field) from None


class GrammarCompiler:
    """Compiles constraints for one model. Its token index is built at the first use, on the caller's thread."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self._size = size
        self._lock = threading.Lock()
        self._index: tuple[llguidance.LLTokenizer, DigitLimit] | None = None

    def compile(self, constraint: Constraint) -> Matcher:
        field = constraint.field
        with self._lock:
            self._index = tokenizer, digits = self._index or self._build_index(field)
        try:
            grammar = _PREAMBLE + tokens.resolve(constraint.lark, self._vocabulary, self._size)
        except GbnfError as error:
            raise RequestError(f"{field} can't be enforced: {error}", field) from None
        matcher = deep_stack.call(lambda: llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS))
        # A warning means that part of the schema would be ignored.
        problems = matcher.get_grammar_warnings()
        matcher.compute_bitmask()
        if matcher.is_error() or problems:
            raise RequestError(f"{field} can't be enforced: {explain(matcher.get_error() or problems[0])}", field)
        is_json = "%json {" in grammar
        written = constraint.prefix and prefill.consume(
            constraint.prefix, matcher, tokenizer, self._vocabulary, is_json=is_json
        )
        if written is None:
            raise RequestError(
                f"the prefilled answer starts as {field} asks, and then breaks it; correct it or leave it out", field
            )
        return Matcher(matcher, field, self._vocabulary, digits if is_json else None, written.encode())

    def _build_index(self, field: str) -> tuple[llguidance.LLTokenizer, DigitLimit]:
        vocabulary = self._vocabulary
        ends = sorted(token for token in vocabulary.end_tokens if 0 <= token < self._size)
        if not ends:
            raise RequestError(f"{field} needs a model with an end token, and this one has none", field)
        pieces = [vocabulary.piece(token) for token in range(self._size)]
        special = sorted(token for token in {*vocabulary.hidden, *ends} if token < self._size)
        source = _TokenSource(
            vocabulary, eos_token_id=ends[0], bos_token_id=None, tokens=pieces, special_token_ids=special
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(source), eos_token=ends), DigitLimit(pieces)


class _TokenSource(SimpleNamespace):
    """What llguidance's `TokenizerWrapper` reads."""

    def __init__(self, vocabulary: Vocabulary, **fields: Any) -> None:
        super().__init__(**fields)
        self._vocabulary = vocabulary

    def __call__(self, text: bytes | str) -> list[int]:
        text = text.decode() if isinstance(text, bytes) else text
        return self._vocabulary.encode(text, add_special=False, parse_special=False)
