"""Constraints on generated text, enforced by llguidance."""

import json
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from shoal._errors import RequestError, first_line
from shoal.text.tokenizers.vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 256 << 10

# At most one space, after a comma or a colon. With no bound a model can pad for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forced tokens come from tokenising fixed text alone, where SentencePiece adds a space that the grammar then rejects.
_PREAMBLE = '%llguidance {"no_forcing": true}\n'
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


@dataclass(frozen=True)
class Constraint:
    """A grammar in llguidance's Lark syntax, with the request field that errors should name."""

    lark: str
    field: str

    def __post_init__(self) -> None:
        _check_size(self.lark, self.field)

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
            return Constraint(any_to_lark(grammar), field)
        except Exception as error:  # the converter raises bare exceptions
            raise RequestError(f"{field} is not a valid GBNF grammar: {first_line(error)}", field) from None


def _check_size(text: str, field: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise RequestError(f"{field} has an unpaired surrogate; send valid Unicode", field) from None
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{field} is larger than the limit of {MAX_GRAMMAR_BYTES:,} bytes; simplify it", field)


def json_rule(schema: Mapping[str, Any], field: str, *, lenient: bool = False) -> str:
    """The Lark expression for JSON that fits a schema. If `lenient`, a schema that can't be enforced is left free."""
    if not lenient:
        return _json_rule(schema, field)
    with suppress(RequestError):
        rule = _json_rule(schema, field)
        if not llguidance.LLMatcher.validate_grammar(f"start: {rule}"):
            return rule
    return _json_rule({"type": "object"} if schema.get("type") == "object" else {}, field)


def _json_rule(schema: Mapping[str, Any], field: str) -> str:
    try:
        # The schema's own `x-guidance` could switch checks off.
        return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} is not a JSON schema: {first_line(error)}", field) from None


class GrammarError(Exception):
    """A grammar failed part of the way through generation."""


class Matcher:
    """One sequence's state in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    @property
    def complete(self) -> bool:
        """Whether only an end token can follow."""
        return self._matcher.is_stopped()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def count_valid(self, drafts: Sequence[int]) -> int:
        """How many of the leading draft tokens the grammar accepts."""
        return self._matcher.validate_tokens(list(drafts))

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """The bitmask of allowed tokens for the next position, and for the one after each draft token."""
        masks = [self._matcher.compute_bitmask()]
        self._check()
        ahead = self.copy() if drafts else self
        for token in drafts:
            ahead._matcher.consume_token(token)
            masks.append(ahead._matcher.compute_bitmask())
            if ahead._matcher.is_error():
                return masks[:-1]
        return masks

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"the output's constraint can't be enforced: {first_line(self._matcher.get_error())}")


class GrammarCompiler:
    """Compiles constraints for one model. Its token index is built at the first use, on the caller's thread."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self._size = size
        self._lock = threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None

    def compile(self, constraint: Constraint) -> Matcher:
        with self._lock:
            self._tokenizer = self._tokenizer or self._build_tokenizer(constraint.field)
        matcher = llguidance.LLMatcher(self._tokenizer, _PREAMBLE + constraint.lark, log_level=0, limits=_LIMITS)
        # A warning means that part of the schema would be ignored.
        problems = matcher.get_grammar_warnings()
        matcher.compute_bitmask()
        if matcher.is_error() or problems:
            reason = first_line(matcher.get_error() or problems[0])
            raise RequestError(f"{constraint.field} can't be enforced: {reason}", constraint.field)
        return Matcher(matcher)

    def _build_tokenizer(self, field: str) -> llguidance.LLTokenizer:
        vocabulary = self._vocabulary
        ends = sorted(token for token in vocabulary.end_tokens if 0 <= token < self._size)
        if not ends:
            raise RequestError(f"{field} needs a model with an end token, and this one has none", field)
        pieces = [vocabulary.piece(token) for token in range(self._size)]
        special = sorted(token for token in {*vocabulary.hidden, *ends} if token < self._size)
        source = _TokenSource(
            vocabulary, eos_token_id=ends[0], bos_token_id=None, tokens=pieces, special_token_ids=special
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(source), eos_token=ends)


class _TokenSource(SimpleNamespace):
    """What llguidance's `TokenizerWrapper` reads."""

    def __init__(self, vocabulary: Vocabulary, **fields: Any) -> None:
        super().__init__(**fields)
        self._vocabulary = vocabulary

    def __call__(self, text: bytes | str) -> list[int]:
        text = text.decode() if isinstance(text, bytes) else text
        return self._vocabulary.encode(text, add_special=False, parse_special=False)
